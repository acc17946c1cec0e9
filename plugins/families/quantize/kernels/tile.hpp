// The shape of a quantize kernel's work. vocabulary.hpp names the tiles. `warps` and `blocks_per_sm` are a kernel's
// launch bounds.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

struct QuantizeTile {
  int items_per_thread = 1;  // The scales that a thread of sum_scales or nest_scales takes.
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels
