// What a block of matmul_warp_tiles or matmul_warp_slabs computes, and what each of its warps takes of that.
#pragma once

#include "plugins/families/matmul/kernels/warp_tiles_layout.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

struct BlockWork {
  WorkTile tile;
  int first_step = 0;
  int end_step;
  float* partials = nullptr;  // Null if the block has all of K.

  __device__ __forceinline__ BlockWork(const WarpTilesArguments& args, u32 index)
      : tile(
            args.tile(index < args.whole_tiles ? index : args.whole_tiles + (index - args.whole_tiles) / args.split_k)),
        end_step(static_cast<int>(args.steps)) {
    if (index < args.whole_tiles) return;
    const u32 block = index - args.whole_tiles;
    const u32 part = block % args.split_k;
    first_step = static_cast<int>(part * args.steps / args.split_k);
    end_step = static_cast<int>((part + 1) * args.steps / args.split_k);
    partials = args.partials + block * args.tile_tokens * args.tile_rows;
  }

  // The same, worked out anew, so that it takes no registers during a mainloop.
  static __device__ __forceinline__ BlockWork again(const WarpTilesArguments& args) {
    u32 index = blockIdx.x;
    ptx::keep_in_register(index);
    return {args, index};
  }
};

// The row and the token count from the tile's first.
template <MatmulTile kTile>
struct WarpPlace {
  static constexpr int kSlabs = kTile.warp_rows / kMmaRows;
  static constexpr int kGroups = warp_tokens(kTile) / kMmaTokens;
  using Accumulators = float4[kSlabs][kGroups];  // C fragments.

  u32 warp = ptx::warp_index();
  int row = warp % row_warps(kTile) * kTile.warp_rows;
  int token = warp / row_warps(kTile) % token_warps(kTile) * warp_tokens(kTile);
  int slice = kTile.k_slices == 1 ? 0 : warp / (kTile.warps / kTile.k_slices);
};

}  // namespace kernlet::kernels
