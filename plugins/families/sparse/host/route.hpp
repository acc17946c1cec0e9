// How one kernel would do a sparse product: what is copied for it, in which panels, and about how long it takes.
#pragma once

#include "plugins/families/sparse/host/panels.hpp"

namespace kernlet::plugin {

struct SparseRoute {
  bool copies_a = false;  // SpMM's copy of a is its expansion.
  bool copies_b = false;
  bool b_by_columns = false;  // The kernel takes b by columns.
  PanelShape panel = {};
  // Offsets in the scratch, which begins with the copy of a.
  i64 b_offset = 0;
  i64 rest_offset = 0;  // SpMM's marks, or the dense product that SDDMM samples.
  i64 scratch_bytes = 0;
};

inline bool is_tiled(const SparseKernel& kernel) {
  return kernel.kind == SparseKind::kTiles || kernel.kind == SparseKind::kWarpTiles;
}

// Returns nothing if the kernel cannot take the problem.
std::optional<SparseRoute> route_for(const SparseKernel& kernel, const SparseProblem& problem);

// The kernel's time in microseconds, on a GPU like an H100 with this many multiprocessors.
double estimate(const SparseKernel& kernel, const SparseProblem& problem, const SparseRoute& route,
                i64 multiprocessors);

// The entries of an average band. It is judged from the whole matrix, so that every piece of it makes the same choices.
double mean_entries(const sparse::Pattern& pattern);

}  // namespace kernlet::plugin
