// Estimates of a kernel's time, for choosing among tiles.
#pragma once

#include "plugins/families/matmul/host/problem.hpp"

namespace kernlet::plugin {

// How the blocks of a cluster share the work.
struct Schedule {
  double cycles = 0;
  u32 split_k = 1;
  bool multicast_x = false;
};

// For one launch on `rows` rows of each of `experts` experts.
Schedule best_schedule(const MatmulKernel& row, const Problem& problem, i64 tokens, i64 rows, int experts);

// For writing `values` values of a panel, or of a copy of x.
double copying_cycles(const Problem& problem, i64 values);

// As far as the pointer does not matter.
bool can_tma_store(const MatmulKernel& row, const Problem& problem, i64 rows);

}  // namespace kernlet::plugin
