// How a kernel serves a product: on the operands as they are, or on copies in the scratch.
//
// The scratch holds the experts' tile list, then a batch of x, then a panel of the weights, then the partial
// sums of split-K.
#pragma once

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {

struct Route {
  // Gives nothing if the kernel cannot take the problem.
  static std::optional<Route> of(const MatmulKernel& kernel, const MatmulProblem& problem);

  [[nodiscard]] i64 scratch_bytes() const { return partials_at() + partial_bytes; }
  [[nodiscard]] i64 partials_at() const { return list_bytes + x_bytes + panel_bytes; }

  enum class Input : u8 { kAsItIs, kAligned, kReordered, kConverted };
  XForm form = XForm::kAsGiven;
  Input input = Input::kAsItIs;
  i64 batch_tokens = 0;
  i64 x_pitch = 0;

  // A panel is weights of x's type with aligned rows: all of some experts, or some rows of the product for one.
  bool has_panels = false;
  i64 panel_rows = 0;
  int panel_experts = 0;

  i64 list_bytes = 0;
  i64 x_bytes = 0;
  i64 panel_bytes = 0;
  i64 partial_bytes = 0;  // Only a plan knows these.
  double cycles = 0;
};

// The most blocks among which the kernel can share K.
i64 most_split_k(const MatmulKernel& kernel, const MatmulProblem& problem);

// The pitch of a panel for this many rows of the product.
i64 panel_pitch(const MatmulProblem& problem, i64 rows);

}  // namespace kernlet::plugin
