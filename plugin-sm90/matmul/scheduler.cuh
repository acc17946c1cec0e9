// The tile scheduler of matmul_tiles: which tiles a block computes, and which part of K.
#pragma once

#include "plugin-sm90/pipeline.cuh"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::matmul_tiles {

using Arguments = TilesArguments;

template <MatmulTile kTile>
__device__ __forceinline__ int tile_rows(const Arguments& args) {
  return may_lose_rows(kTile) ? args.tile_rows : kTile.rows;
}

// This block's tile of a work item. The result's `rows` may exceed the tile's, or be 0 or less. A tile without tokens
// ends the block's work.
template <MatmulTile kTile>
__device__ __forceinline__ WorkTile work_tile(const Arguments& args, u32 item) {
  const auto [token_tile, row_tile] = args.order.place_of(item);
  const int row =
      static_cast<int>(args.multicast_x ? 2 * row_tile + ptx::cluster_ctarank() : row_tile) * tile_rows<kTile>(args);
  const int rows = static_cast<int>(args.matmul.rows) - row;
  return {args.matmul, token_tile, kTile.tokens, row, may_lose_rows(kTile) ? min(rows, args.tile_rows) : rows};
}

// The steps along K that split-K gives this block. Its K slices take them round-robin.
struct StepRange {
  int first;
  int end;

  __device__ __forceinline__ explicit StepRange(const Arguments& args)
      : first(args.multicast_x ? 0 : static_cast<int>(ptx::cluster_ctarank()) * args.steps_per_split),
        end(min(first + args.steps_per_split, args.steps)) {}
};

// Whether cp.async fills the side pipeline, in place of TMA. Every consumer lane then releases a stage for itself,
// since compute-sanitizer's racecheck does not accept one lane's arrival for its warp.
template <class W, class X>
__device__ __forceinline__ bool side_uses_cp_async(const Arguments& args) {
  using Operands = OperandKinds<W, X>;
  if constexpr (Operands::kDecodes) return !Operands::Layout::kAligned && !args.tma_loads_w;
  return Operands::kStagesScales;
}

}  // namespace kernlet::kernels::matmul_tiles
