// Decides everything about a matmul, so that running it only fills arguments.
#pragma once

#include "plugins/families/matmul/host/route.hpp"

namespace kernlet::plugin {

// All that is decided beside the kernel.
struct MatmulPlan {
  Route route;
  // The indices say whether the batch, and whether the panel, is a shorter last one.
  Schedule schedules[2][2] = {};
  // Each helper kernel is set only if the route needs it.
  uint32_t list_tiles = 0;
  uint32_t copy_x = 0;      // align_rows, reorder_inputs, or a kernel that converts.
  uint32_t make_panel = 0;  // A decoder, or align_rows.
  uint32_t scale_panel = 0;
  uint32_t add_splits = 0;
};

// Whether the panels are decoded. Otherwise they are aligned copies.
inline bool decodes_panels(const MatmulProblem& problem) {
  return problem.whole.w.format != kDenseFormat && !problem.is_scaled();
}

// The type that a panel is decoded to. Only bf16 has the range for one that is then scaled to f16.
inline int decoded_type(const MatmulProblem& problem) { return problem.form == XForm::kF16 ? KL_BF16 : problem.x_type; }

// The lowest estimate of any kernel, without tuning. Infinite if only a fallback takes the product.
double fastest_cycles(const MatmulProblem& problem);

void add_matmul_key(const Job& job, ChoiceKey& key);
void choose_matmul(const Backend& backend, const Job& job, kl_choice& choice);

}  // namespace kernlet::plugin
