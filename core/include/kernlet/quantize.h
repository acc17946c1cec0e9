/* Quantized tensors. docs/formats.md gives each format's bytes and arithmetic. */
#ifndef KERNLET_QUANTIZE_H
#define KERNLET_QUANTIZE_H

#include <kernlet/context.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { KL_FORMAT_NF4 = 1 /* "nf4": bitsandbytes' 4-bit NormalFloat. */ };

enum { KL_QUANTIZED_NESTED = 1 /* The scales are themselves quantized, to 8 bits. */ };

/* The roles of a quantized tensor's buffers, with the names that bitsandbytes gives them. */
enum {
  KL_PART_CODES = 0,        /* weight */
  KL_PART_SCALES = 1,       /* absmax: f32, or u8 if nested */
  KL_PART_SCALE_SCALES = 2, /* nested_absmax: f32 */
  KL_PART_SCALE_TABLE = 3,  /* nested_quant_map: 256 f32 */
  KL_PART_SCALE_OFFSET = 4, /* nested_offset: one f32 */
  KL_MAX_PARTS = 12
};

/* Plain data: every backend reads the same bytes. */
typedef struct kl_quantized {
  uint32_t size;
  uint32_t flags;                /* KL_QUANTIZED_ values. */
  int32_t format;                /* A KL_FORMAT_ value. */
  int32_t block_size;            /* Values that share a scale. NF4: a power of two from 32 to 4096; 0 means 64. */
  kl_tensor view;                /* Shape, device and original type. Its `data` and strides are not read. */
  kl_buffer parts[KL_MAX_PARTS]; /* By role, on the view's device. Those that the format lacks are empty. */
} kl_quantized;

/* Given `size`, `view`, and optionally `flags` and `block_size`, sets `format`, `block_size` and each part's `bytes`.
 * The caller then points each non-empty part's `data` at memory of that size. */
KL_API kl_status kl_quantized_init(kl_quantized* q, const char* format);

typedef struct kl_quantize_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
} kl_quantize_options;

/* Encodes `x` (f32, f16 or bf16; packed; of q's shape) into q's parts, with the same bytes on every backend.
 * A NaN or infinity is reported as KL_BAD_DATA, and its block decodes to NaN. */
KL_API kl_status kl_quantize(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                             const kl_quantize_options* options, const kl_call* call);

/* Each _scratch function gives the scratch with which its operation, on operands that need no staging, allocates
 * nothing. It reads no data and queues nothing, and the operands' pointers may be NULL. */
KL_API kl_status kl_quantize_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                                     const kl_quantize_options* options, uint64_t* bytes);

typedef struct kl_dequantize_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
} kl_dequantize_options;

/* Decodes `q` into `y` (f32, f16 or bf16; packed; of q's shape). */
KL_API kl_status kl_dequantize(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                               const kl_dequantize_options* options, const kl_call* call);

KL_API kl_status kl_dequantize_scratch(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                                       const kl_dequantize_options* options, uint64_t* bytes);

#ifdef __cplusplus
}
#endif
#endif
