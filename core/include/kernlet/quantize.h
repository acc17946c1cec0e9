/* Quantized tensors. docs/reference/formats.md gives each format's bytes and arithmetic. */
#ifndef KERNLET_QUANTIZE_H
#define KERNLET_QUANTIZE_H

#include <kernlet/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A format's name is the end of its constant, in lower case. */
enum {
  /* Plain values, for matmul alone: `view` is then the tensor itself, with its `data` and strides. */
  KL_FORMAT_DENSE = 0,
  /* bitsandbytes'. */
  KL_FORMAT_NF4 = 1,
  KL_FORMAT_FP4 = 2,
  KL_FORMAT_MAP8 = 3, /* Blockwise 8-bit, through a table of 256 values. */
  KL_FORMAT_INT8 = 4, /* Row-wise, as in LLM.int8. */
  /* What GPTQ and AWQ checkpoints convert to. */
  KL_FORMAT_INT4_GROUPED = 5,
  KL_FORMAT_INT8_GROUPED = 6,
  KL_FORMAT_INT2_GROUPED = 12,
  KL_FORMAT_INT3_GROUPED = 13,
  /* The Open Compute Project's. */
  KL_FORMAT_FP8_E4M3 = 7,
  KL_FORMAT_FP8_E5M2 = 8,
  KL_FORMAT_MXFP4 = 9,
  KL_FORMAT_MXFP8 = 11, /* E4M3 with E8M0 scales. */
  /* NVIDIA's. */
  KL_FORMAT_NVFP4 = 10,
  /* GGUF's. */
  KL_FORMAT_Q4_0 = 16,
  KL_FORMAT_Q4_1 = 17,
  KL_FORMAT_Q5_0 = 18,
  KL_FORMAT_Q5_1 = 19,
  KL_FORMAT_Q8_0 = 20,
  KL_FORMAT_Q2_K = 21,
  KL_FORMAT_Q3_K = 22,
  KL_FORMAT_Q4_K = 23,
  KL_FORMAT_Q5_K = 24,
  KL_FORMAT_Q6_K = 25,
  KL_FORMAT_IQ4_NL = 26,
  KL_FORMAT_IQ4_XS = 27,
  KL_FORMAT_MXFP4_GGUF = 28,
  KL_FORMAT_IQ1_S = 29,
  KL_FORMAT_IQ1_M = 30,
  KL_FORMAT_IQ2_XXS = 31,
  KL_FORMAT_IQ2_XS = 32,
  KL_FORMAT_IQ2_S = 33,
  KL_FORMAT_IQ3_XXS = 34,
  KL_FORMAT_IQ3_S = 35,
  KL_FORMAT_TQ1_0 = 36,
  KL_FORMAT_TQ2_0 = 37,
  KL_FORMAT_Q1_0 = 38,
  KL_FORMAT_Q2_0 = 39,
  KL_FORMAT_NVFP4_GGUF = 40
};

enum {
  KL_QUANTIZED_NESTED = 1,      /* NF4, FP4: the scales are themselves quantized, to 8 bits. */
  KL_QUANTIZED_ZERO_POINTS = 2, /* Grouped: each group has a zero of its own. */
  KL_QUANTIZED_REORDERED = 4 /* Grouped: the columns are stored in another order, as GPTQ's activation order needs. */
};

/* The roles of a quantized tensor's buffers. */
enum {
  KL_PART_CODES = 0,
  KL_PART_SCALES = 1,
  KL_PART_SCALE_SCALES = 2, /* Nested: an f32 for each 256 scales. NVFP4: the f32 global scales. */
  KL_PART_SCALE_TABLE = 3,  /* Nested: 256 f32. */
  KL_PART_SCALE_OFFSET = 4, /* Nested: one f32. */
  KL_PART_TABLE = 5,        /* map8: 256 f32. */
  KL_PART_ZEROS = 6,        /* A u8 for each group. */
  KL_PART_COLUMN_ORDER = 7, /* An i32 for each column: where in a row it is stored. */
  KL_MAX_PARTS = 12
};

enum { KL_BLOCK_WHOLE = -1 };

/* Plain data: every backend reads the same bytes. The last axis is the columns, and the others together the rows. */
typedef struct kl_quantized {
  uint32_t size;
  uint32_t flags;     /* KL_QUANTIZED_ values. */
  int32_t format;     /* A KL_FORMAT_ value. */
  int32_t block_size; /* Neighbours that share a scale, or KL_BLOCK_WHOLE for a row. 0: the format's default. */
  /* FP8, MXFP8: rows that share it, by default 1. KL_BLOCK_WHOLE gives the tensor one scale.
   * NVFP4: rows that share a global scale, by default all. */
  int32_t block_rows;
  int32_t scale_dtype;           /* Grouped: KL_F16 (the default), KL_BF16 or KL_F32. */
  kl_tensor view;                /* Shape, device and original type. Its `data` and strides are not read. */
  kl_buffer parts[KL_MAX_PARTS]; /* By role, on the view's device. Those that the format lacks are empty. */
} kl_quantized;

/* Given `size`, `view` and any choices among the other fields, sets `format`, the defaults and each part's `bytes`.
 * The caller then points each non-empty part's `data` at memory of that size. */
KL_API kl_status kl_quantized_init(kl_quantized* q, const char* format);

enum {
  /* Search for the scales of least squared error. kl_describe's "formats" says which have a search. The others ignore
   * this, and GGUF's K and IQ types always search. */
  KL_QUANTIZE_SEARCH = 1
};

typedef struct kl_quantize_options {
  uint32_t size;
  uint32_t flags;  /* KL_QUANTIZE_ values. */
  kl_tensor table; /* For map8: 256 f32 in rising order, from -1 to 1 at most. By default the signed dynamic map. */
  /* Optional, f32: what each column's squared error counts for, such as the mean square of its input. It implies
   * KL_QUANTIZE_SEARCH. For x[..., N, K] it is [K], or [..., K] with a row for each matrix. */
  kl_tensor importance;
} kl_quantize_options;

/* Encodes `x` (f32, f16 or bf16; packed; of q's shape) into q's parts, with the same bytes on every backend.
 * A value that is NaN, infinite or too large for the format is reported as KL_BAD_DATA, and its block decodes to NaN.
 * kl_describe's "formats" says which have an encoder. */
KL_API kl_status kl_quantize(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                             const kl_quantize_options* options, const kl_call* call);

/* Each _scratch function gives the scratch with which its operation, on operands that need no staging, allocates
 * nothing. It reads no data and queues nothing, and the operands' pointers may be NULL. Those count as aligned: a
 * matmul whose input does not start at a multiple of 16 bytes may need more. */
KL_API kl_status kl_quantize_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                                     const kl_quantize_options* options, uint64_t* bytes);

KL_API kl_status kl_quantize_plan(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                                  const kl_quantize_options* options, const kl_plan_options* plan_options,
                                  kl_plan** plan);

typedef struct kl_round_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
} kl_round_options;

/* Error feedback, as in GPTQ. It gives C columns of q[N, K] new codes, in the order of the i32 `columns`[C], and keeps
 * the scales. Column j of y[N, C] becomes the value that q can hold nearest to
 *   x[:, j] + the sum over i < j of (x[:, i] - y[:, i]) * feedback[i, j].
 * x, feedback[C, C] and y are f32 and packed, and the format must have a search. IQ3 types round eight columns at once:
 * they must be an aligned group in rising order, and feedback's diagonal gives their importance.
 * A bad column, or a sum that is not finite, is reported as KL_BAD_DATA. It keeps its code, and y gets NaN. */
KL_API kl_status kl_round_columns(kl_context* context, const kl_tensor* x, const kl_tensor* columns,
                                  const kl_tensor* feedback, const kl_quantized* q, const kl_tensor* y,
                                  const kl_round_options* options, const kl_call* call);

KL_API kl_status kl_round_columns_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* columns,
                                          const kl_tensor* feedback, const kl_quantized* q, const kl_tensor* y,
                                          const kl_round_options* options, uint64_t* bytes);

KL_API kl_status kl_round_columns_plan(kl_context* context, const kl_tensor* x, const kl_tensor* columns,
                                       const kl_tensor* feedback, const kl_quantized* q, const kl_tensor* y,
                                       const kl_round_options* options, const kl_plan_options* plan_options,
                                       kl_plan** plan);

typedef struct kl_dequantize_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
} kl_dequantize_options;

/* Decodes `q` into `y` (f32, f16 or bf16; packed; of q's shape). */
KL_API kl_status kl_dequantize(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                               const kl_dequantize_options* options, const kl_call* call);

KL_API kl_status kl_dequantize_scratch(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                                       const kl_dequantize_options* options, uint64_t* bytes);

KL_API kl_status kl_dequantize_plan(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                                    const kl_dequantize_options* options, const kl_plan_options* plan_options,
                                    kl_plan** plan);

typedef struct kl_gather_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
} kl_gather_options;

/* y[..., K] = the decoded rows of q[N, K] that indices[...] names, as an embedding does. q may be plain, as
 * matmul's weights may. The indices are i32 or i64, and they and y are packed. One outside 0 to N - 1 is reported as
 * KL_BAD_DATA, and gives a row of NaN. */
KL_API kl_status kl_gather(kl_context* context, const kl_quantized* q, const kl_tensor* indices, const kl_tensor* y,
                           const kl_gather_options* options, const kl_call* call);

KL_API kl_status kl_gather_scratch(kl_context* context, const kl_quantized* q, const kl_tensor* indices,
                                   const kl_tensor* y, const kl_gather_options* options, uint64_t* bytes);

KL_API kl_status kl_gather_plan(kl_context* context, const kl_quantized* q, const kl_tensor* indices,
                                const kl_tensor* y, const kl_gather_options* options,
                                const kl_plan_options* plan_options, kl_plan** plan);

#ifdef __cplusplus
}
#endif
#endif
