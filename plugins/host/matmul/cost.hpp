// Estimates of a kernel's time, for choosing among tiles.
#pragma once

#include "plugins/host/matmul/problem.hpp"

namespace kernlet::plugin {

// How the blocks of a cluster share the work.
struct Cut {
  double cycles = 0;
  u32 splits = 1;
  bool shares_x = false;
};

// For one launch on `rows` rows of each of `experts` experts.
Cut best_cut(const Row& row, const Problem& problem, i64 tokens, i64 rows, int experts);

// For writing `values` values of a panel, or of a copy of x.
double copying_cycles(const Problem& problem, i64 values);

// As far as the pointer does not matter.
bool can_map_y(const Row& row, const Problem& problem, i64 rows);

}  // namespace kernlet::plugin
