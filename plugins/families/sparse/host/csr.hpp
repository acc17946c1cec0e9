// The grids of the CSR kernels, and their launches.
#pragma once

#include "plugins/families/sparse/host/route.hpp"

namespace kernlet::plugin {

// How spmm_rows shares out a product.
struct RowTeams {
  RowTeams(const SparseKernel& kernel, const sparse::Product& p, i64 multiprocessors);

  i64 slices;
  i64 team;         // The threads that share a row.
  i64 in_lane;      // The entries that each of them takes in a round.
  i64 threads;      // In a block.
  i64 longest_row;  // A longer one is left to the whole block.
};

// The lanes of spmm_merge that share an entry, and the slices into which that cuts b's columns.
struct MergeGroups {
  MergeGroups(const SparseKernel& kernel, const sparse::Product& p);

  i64 lanes;
  i64 slices;
};

// The partial sums that spmm_merge leaves to join_runs.
i64 merge_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel);

void launch_rows(const PanelLaunch& launch);
void launch_runs(const PanelLaunch& launch);

}  // namespace kernlet::plugin
