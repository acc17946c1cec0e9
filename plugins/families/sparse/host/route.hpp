// How one kernel would do a sparse product: what is copied for it, in which panels, and about how long it takes.
#pragma once

#include "plugins/families/sparse/host/panels.hpp"

namespace kernlet::plugin {

struct SparseRoute {
  bool copies_a = false;  // For SpMM, that expands it.
  bool copies_b = false;
  bool b_by_columns = false;  // As the kernel takes it.
  PanelShape panel = {};
  // In the scratch, which begins with the copy of a.
  i64 b_offset = 0;
  i64 rest_offset = 0;  // SpMM's marks, or the sums that SDDMM samples.
  i64 scratch_bytes = 0;
};

inline bool is_tiled(const SparseKernel& row) {
  return row.kind == SparseKind::kTiles || row.kind == SparseKind::kWarpTiles;
}

// Nothing if the kernel cannot take the problem.
std::optional<SparseRoute> route_for(const SparseKernel& row, const SparseProblem& problem);

// Microseconds on a GPU like an H100 with so many multiprocessors.
double estimate(const SparseKernel& row, const SparseProblem& problem, const SparseRoute& route, i64 multiprocessors);

// For the whole matrix, so that every piece of it makes the same choices.
double mean_entries(const sparse::Pattern& pattern);

}  // namespace kernlet::plugin
