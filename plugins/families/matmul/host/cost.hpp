// Estimates of a kernel's time, for choosing among tiles and schedules.
#pragma once

#include "plugins/families/matmul/host/problem.hpp"

namespace kernlet::plugin {

// The most blocks in a cluster that every Hopper GPU can launch.
constexpr int kMostSplitK = 8;

// How the blocks of a cluster share the work.
struct Schedule {
  u32 split_k = 1;
  bool multicast_x = false;
};

struct TimedSchedule {
  double cycles = 0;
  Schedule schedule = {};
};

// The fastest schedule of one launch on `rows` rows of each of `experts` experts. It keeps to a forced split-K.
TimedSchedule best_schedule(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows,
                            int experts);

// The time to write `values` values of a panel, or of a copy of x.
double copying_cycles(const MatmulProblem& problem, i64 values);

// Whether the epilogue can store y by TMA, provided that y's address is aligned.
bool can_tma_store(const MatmulKernel& kernel, const MatmulProblem& problem, i64 rows);

}  // namespace kernlet::plugin
