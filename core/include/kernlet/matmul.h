/* Matrix products with quantized or plain weights. */
#ifndef KERNLET_MATMUL_H
#define KERNLET_MATMUL_H

#include <kernlet/quantize.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  KL_MATMUL_TRANSPOSE = 1,  /* y[..., K] = x[..., N] times w[N, K], as a backward pass needs. */
  KL_MATMUL_ACCUMULATE = 2, /* The product is added to what y holds. */
  KL_MATMUL_ROUND_INPUT = 4 /* An f32 x may be rounded to bf16 where that is faster. */
};

typedef struct kl_matmul_options {
  uint32_t size;
  uint32_t flags; /* KL_MATMUL_ values. */
  kl_tensor bias; /* Optional: one value for each column of y. With experts, a row of those for each. */
  /* For a mixture of experts w[E, N, K]: E counts, i32 or i64. The first expert takes that many rows of x, the second
   * the next, and so on. Counts that do not add up to x's rows are reported as KL_BAD_DATA, and y is NaN. */
  kl_tensor expert_rows;
  /* Quantizes x first, and multiplies 8 bits by 8: KL_FORMAT_INT8 for int8 weights, or an FP8 format for FP8 weights.
   * Each row of x gets a scale, or each block of it if w has blocks. 0: x is used as it is.
   * Two more choices only allow x to be rounded, where that is faster: KL_FORMAT_Q8_0 with any w, and
   * KL_FORMAT_FP8_E4M3 with KL_FORMAT_INT4_GROUPED or KL_FORMAT_MXFP4. */
  int32_t x_format;
  /* LLM.int8, with KL_FORMAT_INT8: a column of x that holds a magnitude of at least this is not quantized. 0: none. */
  float outlier_threshold;
} kl_matmul_options;

/* y[..., N] = x[..., K] times w[N, K] transposed, plus the bias, summed in f32 or in exact integers.
 * x, y, the bias and dense weights are each f32, f16 or bf16. Their rows are packed, and may have a constant gap
 * between them. */
KL_API kl_status kl_matmul(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                           const kl_matmul_options* options, const kl_call* call);

KL_API kl_status kl_matmul_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                                   const kl_matmul_options* options, uint64_t* bytes);

KL_API kl_status kl_matmul_plan(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                                const kl_matmul_options* options, const kl_plan_options* plan_options, kl_plan** plan);

/* The same for an x that is already quantized: int8 by int8, or FP8 by FP8. An FP8 operand has scales for whole rows
 * or for multiples of 128 columns, and those of x are each for one row or for all. */
KL_API kl_status kl_matmul_quantized(kl_context* context, const kl_quantized* x, const kl_quantized* w,
                                     const kl_tensor* y, const kl_matmul_options* options, const kl_call* call);

KL_API kl_status kl_matmul_quantized_scratch(kl_context* context, const kl_quantized* x, const kl_quantized* w,
                                             const kl_tensor* y, const kl_matmul_options* options, uint64_t* bytes);

KL_API kl_status kl_matmul_quantized_plan(kl_context* context, const kl_quantized* x, const kl_quantized* w,
                                          const kl_tensor* y, const kl_matmul_options* options,
                                          const kl_plan_options* plan_options, kl_plan** plan);

#ifdef __cplusplus
}
#endif
#endif
