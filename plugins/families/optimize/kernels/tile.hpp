// The shape of the optimizer kernel's work. vocabulary.hpp names the tiles. `warps` and `blocks_per_sm` are a
// kernel's launch bounds.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

struct OptimizeTile {
  int moment_blocks_per_warp = 1;  // A warp takes this many blocks of 256 values, one after another.
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels
