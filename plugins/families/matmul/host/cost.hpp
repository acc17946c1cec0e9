// Estimates of a kernel's time, for choosing among tiles and schedules.
#pragma once

#include "plugins/families/matmul/host/stream_schedule.hpp"

namespace kernlet::plugin {

// The time of things that run side by side: a little more than the longest, and more so the closer the others come.
double overlapped(std::initializer_list<double> times);

// How the blocks of a cluster share the work, or the warps of a kernel that streams.
struct Schedule {
  u32 split_k = 1;
  u16 tile_rows = 0;
  bool multicast_x = false;
  StreamSchedule stream = {};
};

struct TimedSchedule {
  double cycles = 0;
  Schedule schedule = {};
};

// The fastest schedule of one launch on `rows` rows of each of `experts` experts. It keeps to a forced split-K. Its
// time is infinite if there is none.
TimedSchedule best_schedule(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows,
                            int experts);

// What a launch is expected to have along M.
struct TokenTiles {
  double experts;
  double count;
  double tokens;            // In each.
  double share_multiplied;  // Of the tiles' room, since some take the short mainloop.
};

TokenTiles expected_tiles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, int experts);

// The time to write `values` values of a panel, or of a copy of x.
double copying_cycles(const MatmulProblem& problem, i64 values);

// The fastest epilogue without split-K, provided that y's address is aligned to a chunk.
kernels::Epilogue epilogue_for(const MatmulKernel& kernel, const MatmulProblem& problem, i64 rows);

}  // namespace kernlet::plugin
