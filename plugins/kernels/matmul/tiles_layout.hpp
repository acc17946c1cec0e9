// The arguments and shared memory of Hopper's tiled matmul, which the host must fill and size.
#pragma once

#include "plugins/kernels/matmul/arguments.hpp"

namespace kernlet::kernels {

constexpr int kBoxColumns = 64;  // 16-bit values in a row of a box: the 128 bytes that are swizzled.
constexpr int kGroupRows = 64;   // The rows of weights that a warpgroup takes.

constexpr i64 kLargestMapStride = i64{1} << 38;  // In values.

// A CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct TilesArguments {
  TensorMap x;
  TensorMap w;
  TensorMap y;
  MatmulArguments product;
  u32 token_tiles;
  u32 row_tiles;  // Of a whole cluster.
  bool maps_y;    // It has x's type, and the copy engine can write it.
};

// The tokens that a warpgroup writes at once.
KL_PORTABLE constexpr int output_tokens(const Tile& tile) { return lesser(tile.tokens, 64); }

template <Tile kTile>
struct TilesShared {
  struct alignas(1024) Stage {
    u16 w[kTile.rows][kBoxColumns];
    u16 x[kTile.tokens][kBoxColumns];
  } stages[kTile.stages];
  union alignas(1024) Output {
    u16 boxes[2][output_tokens(kTile)][kGroupRows];
    float sums[output_tokens(kTile)][kGroupRows];
  } outputs[kTile.rows / kGroupRows];
  u64 filled[kTile.stages];
  u64 emptied[kTile.stages];
};

}  // namespace kernlet::kernels
