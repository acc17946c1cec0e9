// The shape of a compress kernel's work. vocabulary.hpp names the tiles. `warps` and `blocks_per_sm` are a kernel's
// launch bounds.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

struct CompressTile {
  int chunks_per_block = 1;  // The chunks of an encoder's batch.
  bool stages_input = true;  // The encoder copies its values to shared memory. Otherwise it reads them in place.
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels
