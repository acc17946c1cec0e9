/* Runs the operations of add-ons, which are packaged apart from the core. An add-on's own header names its operations,
 * their operands and their options. kernlet/plugin.h is for writing one. */
#ifndef KERNLET_ADDON_H
#define KERNLET_ADDON_H

#include <kernlet/plan.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { KL_MAX_AXES = 4 };

/* In a kl_report, the causes from this one on are defined by the add-on that was called. */
enum { KL_FIRST_ADDON_CAUSE = 256 };

struct kl_addon;

/* Finds and opens an add-on now, which its first call does otherwise. `addon` may be NULL, or receives its
 * declarations, which last as long as the process. KL_NO_BACKEND says what to install. */
KL_API kl_status kl_addon_open(kl_context* context, const char* name, const struct kl_addon** addon);

/* `operation` is the add-on's name, a dot and the operation's name. `operands` has `count` tensors, in the order that
 * the operation declares. Each has at most KL_MAX_AXES axes, with any strides that are not negative, and shapes are
 * matched from the last axis as in NumPy. `options` is the operation's own struct, or NULL. */
KL_API kl_status kl_run(kl_context* context, const char* operation, int64_t count, const kl_tensor* operands,
                        const void* options, const kl_call* call);

KL_API kl_status kl_run_scratch(kl_context* context, const char* operation, int64_t count, const kl_tensor* operands,
                                const void* options, uint64_t* bytes);

KL_API kl_status kl_run_plan(kl_context* context, const char* operation, int64_t count, const kl_tensor* operands,
                             const void* options, const kl_plan_options* plan_options, kl_plan** plan);

#ifdef __cplusplus
}
#endif
#endif
