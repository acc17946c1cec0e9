// The shape of one matmul kernel's work. vocabulary.hpp names the tiles.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

struct MatmulTile {
  int tokens = 1;  // The most rows of x that a block takes.
  int rows = 1;    // The most rows of w that a block takes.
  // The columns of K in one mainloop iteration. Kernels that work in whole k-tiles do not read it.
  int columns_per_step = 1;
  int warps = 8;              // The warps of a block, producers included.
  int stages = 1;             // The most stages of the main pipeline. A kernel may use fewer, to fit shared memory.
  int blocks_per_sm = 1;      // The blocks that must fit an SM's registers, for __launch_bounds__.
  int k_slices = 1;           // The groups of warps that take the steps along K round-robin (sliced-K).
  int packed_stages = 2;      // In matmul_tiles: the most steps of packed weights in shared memory.
  int warp_rows = 32;         // In matmul_warp_tiles and matmul_warp_slabs: the rows that one warp takes.
  int shared_kibibytes = 99;  // In matmul_warp_slabs: what the stages of x shrink to fit.

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels
