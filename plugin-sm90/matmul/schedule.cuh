// Which tiles and which part of K a block of the tiled matmul takes.
#pragma once

#include "plugin-sm90/ring.cuh"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::matmul_tiles {

using Arguments = TilesArguments;

// Its `rows` are all that are left of the matrix: they may be more than the tile has, or none.
template <MatmulTile kTile>
__device__ __forceinline__ BlockPart tile_of(const Arguments& a, u32 unit) {
  u32 token_tile = 0;
  u32 row_tile = unit;
  if (a.token_tiles > 1) {
    const u32 band = unit / a.band_units;
    const u32 inside = unit - band * a.band_units;
    const u32 width = lesser(a.band_tiles, a.token_tiles - band * a.band_tiles);
    row_tile = inside / width;
    token_tile = band * a.band_tiles + inside - row_tile * width;
  }
  const int row = static_cast<int>(a.multicast_x ? 2 * row_tile + ptx::cluster_ctarank() : row_tile) * kTile.rows;
  return {a.product, token_tile, kTile.tokens, row, static_cast<int>(a.product.rows) - row};
}

// The block's steps along K. Its groups of warps take them in turns.
struct Steps {
  int first;
  int end;

  __device__ __forceinline__ explicit Steps(const Arguments& a)
      : first(a.multicast_x ? 0 : static_cast<int>(ptx::cluster_ctarank()) * a.steps_per_split),
        end(min(first + a.steps_per_split, a.steps)) {}
};

// Whether the helping warps copy for themselves, without the engine. Every lane that reads their stages then releases
// them, since the race checker does not accept one lane's arrival for its warp.
template <class W, class X>
__device__ __forceinline__ bool helpers_copy(const Arguments& a) {
  using Operands = OperandKinds<W, X>;
  if constexpr (Operands::kDecodes) return !Operands::Layout::kAligned && !a.tma_loads_w;
  return Operands::kStagesScales;
}

}  // namespace kernlet::kernels::matmul_tiles
