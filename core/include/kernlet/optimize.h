/* Optimizer steps whose moments take a byte for each value. */
#ifndef KERNLET_OPTIMIZE_H
#define KERNLET_OPTIMIZE_H

#include <kernlet/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  KL_RULE_ADAM = 1,  /* The decay is added to the gradient. */
  KL_RULE_ADAMW = 2, /* The values decay before they move. */
  KL_RULE_LION = 3,  /* The same. */
  KL_RULE_SGD = 4    /* The decay is added to the gradient, and the first step takes that as its momentum. */
};

enum { KL_OPTIMIZE_MAXIMIZE = 1, KL_OPTIMIZE_NESTEROV = 2 };

enum { KL_MOMENT_BLOCK = 256 };

/* Every tensor is packed, and only its number of values counts. A moment is KL_U8 codes with a KL_F32 scale for each
 * KL_MOMENT_BLOCK of them, or KL_F32 values with no scales. It starts as zeros. */
typedef struct kl_parameter {
  uint32_t size;      /* The same for all of an array. */
  uint32_t flags;     /* None yet. */
  kl_tensor values;   /* f32, f16 or bf16. */
  kl_tensor gradient; /* Of the same type. */
  kl_tensor first;
  kl_tensor first_scales;
  kl_tensor second; /* For Adam and AdamW, of the first's type. */
  kl_tensor second_scales;
  kl_tensor step; /* Optional: one KL_F32, KL_I32 or KL_I64, in place of the options' step. It is only read. */
} kl_parameter;

typedef struct kl_optimize_options {
  uint32_t size;
  uint32_t flags; /* KL_OPTIMIZE_ values. */
  int64_t rule;   /* A KL_RULE_ value. */
  int64_t step;   /* The number of this step, from 1. */
  double learning_rate;
  double beta1; /* For SGD, the momentum. */
  double beta2;
  double epsilon;
  double weight_decay;
  double dampening;
  kl_tensor rate;    /* Optional: one KL_F32 or KL_F64, in place of `learning_rate`. */
  kl_tensor skipped; /* Optional: one KL_I64, to which the number of skipped values is added. */
} kl_optimize_options;

/* One step for each of the `count` parameters, in place. It needs no scratch. A value is skipped, and keeps its
 * moments, if its gradient or anything that follows from it is not finite in its type. Every backend gives the same
 * bits. */
KL_API kl_status kl_optimize(kl_context* context, int64_t count, const kl_parameter* parameters,
                             const kl_optimize_options* options, const kl_call* call);

KL_API kl_status kl_optimize_plan(kl_context* context, int64_t count, const kl_parameter* parameters,
                                  const kl_optimize_options* options, const kl_plan_options* plan_options,
                                  kl_plan** plan);

/* As kl_plan_launch, with this step's numbers. `options` has the plan's rule, and its tensors are not read: those that
 * the plan has are among the addresses. */
KL_API kl_status kl_optimize_launch(kl_plan* plan, void* const* addresses, int64_t count,
                                    const kl_optimize_options* options, const kl_call* call);

#ifdef __cplusplus
}
#endif
#endif
