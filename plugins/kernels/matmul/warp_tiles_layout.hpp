// The shared memory of the tiled matmul on mma, which the host must size.
#pragma once

#include "plugins/kernels/matmul/arguments.hpp"

namespace kernlet::kernels {

constexpr int kWarpRows = kWarpSize;  // Of weights. A lane writes each.

template <Tile kTile>
union WarpTilesShared {
  // Row by row, in swizzled pieces of 16 bytes.
  struct alignas(128) Stage {
    u16 w[kTile.rows * kTile.columns];
    u16 x[kTile.tokens * kTile.columns];
  } stages[kTile.stages];
  float turned[kTile.warps][8][kWarpRows + 4];  // The padding spreads a fragment over all banks.
};

}  // namespace kernlet::kernels
