// Launches a sparse product panel by panel.
#pragma once

#include "plugins/families/sparse/host/route.hpp"

namespace kernlet::plugin {

// All that is decided for a product beside its kernel. A helper kernel is set only if the route needs it.
struct SparsePlan {
  SparseRoute route;
  uint32_t arrange_lines = 0;
  uint32_t helper = 0;   // The one that this kind of kernel needs, if any.
  uint32_t general = 0;  // After SpMM on an expansion, this kernel redoes the bands that were marked.
};

void launch_sparse_product(Backend& backend, const Job& job, uint32_t kernel, const SparsePlan& plan,
                           const SparseProblem& problem);

}  // namespace kernlet::plugin
