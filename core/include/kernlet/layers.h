/* A transformer's products as its layers make them: several of one input, with a gate, and by expert. The operands are
 * as in kl_matmul. For a few tokens a GPU does each call in one launch, or kl_experts in two. The only x_format that
 * they take is FP8 for 4-bit weights. */
#ifndef KERNLET_LAYERS_H
#define KERNLET_LAYERS_H

#include <kernlet/matmul.h>

#ifdef __cplusplus
extern "C" {
#endif

/* y[i] = x times w[i] transposed, plus biases[i], as for Q, K and V. The three are arrays of `count`, and the weights
 * may differ in format. `biases` may be NULL, and a bias whose dtype is 0 is absent. The options have no bias and no
 * experts, and their only flag is KL_MATMUL_ROUND_INPUT. */
KL_API kl_status kl_matmul_many(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* biases,
                                const kl_tensor* y, int64_t count, const kl_matmul_options* options,
                                const kl_call* call);

KL_API kl_status kl_matmul_many_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w,
                                        const kl_tensor* biases, const kl_tensor* y, int64_t count,
                                        const kl_matmul_options* options, uint64_t* bytes);

KL_API kl_status kl_matmul_many_plan(kl_context* context, const kl_tensor* x, const kl_quantized* w,
                                     const kl_tensor* biases, const kl_tensor* y, int64_t count,
                                     const kl_matmul_options* options, const kl_plan_options* plan_options,
                                     kl_plan** plan);

/* What a gate makes of its two products, g and u. */
enum {
  KL_ACTIVATION_SILU = 0,      /* g * sigmoid(g) * u */
  KL_ACTIVATION_GELU = 1,      /* gelu(g) * u, with the error function. */
  KL_ACTIVATION_GELU_TANH = 2, /* The same with the approximation by tanh. */
  KL_ACTIVATION_GPT_OSS = 3    /* g * sigmoid(alpha * g) * (u + 1) */
};

enum {
  KL_GATED_INTERLEAVED = 8 /* Where one matrix holds both, its rows are gate and up in turns, as in gpt-oss. */
};

typedef struct kl_gated_options {
  uint32_t size;
  uint32_t flags;     /* KL_GATED_INTERLEAVED, KL_MATMUL_ROUND_INPUT. */
  int32_t activation; /* A KL_ACTIVATION_ value. */
  float alpha;        /* For KL_ACTIVATION_GPT_OSS, by default 1.702. */
  float limit;        /* g is clamped from above and u from both sides. By default 7 for gpt-oss, and otherwise none. */
  int32_t x_format;   /* As in kl_matmul_options. In kl_experts it holds for both products. */
  /* Optional: a value for each row of that matrix. With experts, a row of those for each. */
  kl_tensor gate_bias;
  kl_tensor up_bias;
  kl_tensor down_bias; /* Only for kl_experts. */
} kl_gated_options;

/* y[..., N] = the activation of x times gate[N, K] and x times up[N, K]. If `up` is NULL, gate[2N, K] holds both, by
 * default with the gate's rows first. The two products may be rounded to x's type. */
KL_API kl_status kl_matmul_gated(kl_context* context, const kl_tensor* x, const kl_quantized* gate,
                                 const kl_quantized* up, const kl_tensor* y, const kl_gated_options* options,
                                 const kl_call* call);

KL_API kl_status kl_matmul_gated_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* gate,
                                         const kl_quantized* up, const kl_tensor* y, const kl_gated_options* options,
                                         uint64_t* bytes);

KL_API kl_status kl_matmul_gated_plan(kl_context* context, const kl_tensor* x, const kl_quantized* gate,
                                      const kl_quantized* up, const kl_tensor* y, const kl_gated_options* options,
                                      const kl_plan_options* plan_options, kl_plan** plan);

/* y[t, s, :] = x[t, :] times w[indices[t, s]] transposed, plus that expert's bias. w is [E, N, K], `indices` [..., S]
 * of i32 or i64, and y [..., S, N]. x is [..., K], or [..., S, K] with a row for each choice. The product may be
 * rounded to x's type. The index -1 is no expert, and gives zeros. Any other outside 0 to E - 1 is reported as
 * KL_BAD_DATA, and gives NaN. The options may have a bias [E, N] and KL_MATMUL_ROUND_INPUT. */
KL_API kl_status kl_matmul_indexed(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                   const kl_quantized* w, const kl_tensor* y, const kl_matmul_options* options,
                                   const kl_call* call);

KL_API kl_status kl_matmul_indexed_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                           const kl_quantized* w, const kl_tensor* y, const kl_matmul_options* options,
                                           uint64_t* bytes);

KL_API kl_status kl_matmul_indexed_plan(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                        const kl_quantized* w, const kl_tensor* y, const kl_matmul_options* options,
                                        const kl_plan_options* plan_options, kl_plan** plan);

/* A whole layer of experts: y[t, :] is the sum over s of routing[t, s] times expert indices[t, s] of x[t, :]. An expert
 * is kl_matmul_gated and then a product with `down`, and what lies between may be rounded to x's type. x is [..., H],
 * `gate` and `up` [E, I, H] or both in `gate`, `down` [E, N, I], and y [..., N]. `indices` are as in kl_matmul_indexed,
 * and `routing` is floats of their shape. The host does not wait, and the order of each sum is fixed. */
KL_API kl_status kl_experts(kl_context* context, const kl_tensor* x, const kl_tensor* indices, const kl_tensor* routing,
                            const kl_quantized* gate, const kl_quantized* up, const kl_quantized* down,
                            const kl_tensor* y, const kl_gated_options* options, const kl_call* call);

KL_API kl_status kl_experts_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                    const kl_tensor* routing, const kl_quantized* gate, const kl_quantized* up,
                                    const kl_quantized* down, const kl_tensor* y, const kl_gated_options* options,
                                    uint64_t* bytes);

KL_API kl_status kl_experts_plan(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                 const kl_tensor* routing, const kl_quantized* gate, const kl_quantized* up,
                                 const kl_quantized* down, const kl_tensor* y, const kl_gated_options* options,
                                 const kl_plan_options* plan_options, kl_plan** plan);

#ifdef __cplusplus
}
#endif
#endif
