// The shape of one quantize kernel's work. vocabulary.hpp names the tiles.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

struct QuantizeTile {
  int tokens = 1;         // The most rows of x that a block takes.
  int rows = 1;           // The most rows of weights that a block takes.
  int columns = 1;        // What a warp takes of K in one step.
  int warps = 8;          // In a block.
  int stages = 1;         // Loads that each warp or thread keeps in flight.
  int blocks_per_sm = 1;  // Blocks that must fit a multiprocessor's registers.
  int depth = 1;          // Groups of warps that take turns along K.
  int slabs = 2;          // The most steps of stored weights that a warp keeps in flight.

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels
