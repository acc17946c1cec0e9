// How one kernel would do a sparse product: what is copied for it, in which panels, and about how long it takes.
#pragma once

#include "plugins/families/sparse/host/panels.hpp"

namespace kernlet::plugin {

struct SparseRoute {
  bool copies_a = false;  // SpMM's copy of a is its expansion, or for 2:4 its values in b's type.
  bool copies_b = false;
  bool b_by_columns = false;  // The kernel takes b by columns.
  PanelShape panel = {};
  // Offsets in the scratch, which begins with the copy of a.
  i64 b_offset = 0;
  i64 rest_offset = 0;  // What the kernel and its helper pass between them.
  i64 scratch_bytes = 0;
};

// One panel of a product, once its operands have been copied.
struct PanelLaunch {
  Backend& backend;
  const Job& job;
  uint32_t kernel;
  uint32_t helper;  // The one that this kind of kernel needs, if any.
  SparseProblem problem;
  PanelShape room;  // The largest panel, for which `rest` was sized.
  u8* rest;
};

inline bool is_tiled(const SparseKernel& kernel) {
  return kernel.kind == SparseKind::kTiles || kernel.kind == SparseKind::kWarpTiles;
}

inline bool has_runs(const SparseKernel& kernel) {
  return kernel.kind == SparseKind::kRuns || kernel.kind == SparseKind::kWarpRuns;
}

// Whether the kernel leaves some bands to spmm_general.
inline bool marks_bands(const SparseKernel& kernel, const SparseProblem& problem) {
  return is_tiled(kernel) && !kernel.is_two_of_four && !problem.is_sampled;
}

// The warps of spmm_vectors that share a band's entries, so that a narrow product of floats still fills the GPU.
i64 gather_ways(const SparseKernel& kernel, const sparse::Product& p, i64 multiprocessors);

// Returns nothing if the kernel cannot take the problem.
std::optional<SparseRoute> route_for(const SparseKernel& kernel, const SparseProblem& problem);

// The kernel's time in microseconds, on a GPU like an H100 with this many multiprocessors.
double estimate(const SparseKernel& kernel, const SparseProblem& problem, const SparseRoute& route,
                i64 multiprocessors);

// The entries of an average band. It is judged from the whole matrix, so that every piece of it makes the same choices.
double mean_entries(const sparse::Pattern& pattern);

}  // namespace kernlet::plugin
