/* Matrix products with quantized weights. */
#ifndef KERNLET_MATMUL_H
#define KERNLET_MATMUL_H

#include <kernlet/quantize.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kl_matmul_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
  kl_tensor bias; /* Optional: [N], packed. */
} kl_matmul_options;

/* y[..., N] = x[..., K] times w[N, K] transposed, plus the bias, summed in f32.
 * x, y and the bias are each f32, f16 or bf16. The rows of x and y are packed, and may have a constant gap between
 * them. */
KL_API kl_status kl_matmul(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                           const kl_matmul_options* options, const kl_call* call);

KL_API kl_status kl_matmul_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                                   const kl_matmul_options* options, uint64_t* bytes);

#ifdef __cplusplus
}
#endif
#endif
