// How a launch of matmul_gemv shares its work among blocks and warps, and how long that takes.
#pragma once

#include <optional>

#include "plugins/families/matmul/host/problem.hpp"

namespace kernlet::plugin {

struct GemvSchedule {
  u32 row_blocks = 0;  // For each item. The matrices share them by their bytes.
  u8 k_slices = 0;
  u8 row_groups = 0;
};

struct TimedGemv {
  double cycles;
  GemvSchedule schedule;
};

struct GemvGrid {
  i64 row_blocks;
  i64 shared_bytes;
};

// Sets each matrix's blocks, and the places in shared memory.
GemvGrid lay_out_gemv(const GemvSchedule& schedule, kernels::GemvArguments& a);

// `busy_items` are the items that are expected to have tokens. Nothing if no schedule fits shared memory.
std::optional<TimedGemv> fastest_gemv(const MatmulKernel& kernel, const GpuSize& gpu, kernels::GemvArguments a,
                                      i64 busy_items);

}  // namespace kernlet::plugin
