// Hopper's matmul, for every number of tokens.
//
// Weights are on the 64-row side of the wgmma, which may come from registers, so they can be decoded on the way and a
// tile may have few tokens. Each warpgroup multiplies 64 rows by all of the tile's tokens, and one more has the copy
// engine fill a ring of stages. Where the tiles are too few for the GPU, K is split: between the warpgroups of a block,
// which take turns and have a ring each, and between the blocks of a cluster.
#pragma once

#include "plugin-sm90/matmul/fp8_blocks.cuh"
#include "plugin-sm90/matmul/loading.cuh"
#include "plugin-sm90/matmul/products.cuh"
#include "plugin-sm90/matmul/tile_output.cuh"

namespace kernlet::kernels::matmul_tiles {

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void multiply_tiles(const Arguments& a, TilesShared<W, X, kTile>& shared, int warp) {
  using Shared = TilesShared<W, X, kTile>;
  Product<Arch, W, X, kTile> product(a, shared, warp);
  u32 unit = ptx::cluster_id();
  product.start(tile_of<kTile>(a, unit));
  if constexpr (Shared::Operands::kDecodes) {
    if constexpr (W::kTableSize > 0) {
      Decoder<Arch, W, X>::fill_tables(a.product.w, shared.small.tables, Shared::kWarps * kWarpSize);
      ptx::bar_sync<Shared::kWarps * kWarpSize>(kMultipliersBarrier);
    }
  }
  ptx::griddep_wait<Arch>();

  int next_box = 0;
#pragma unroll 1
  for (; unit < a.units; unit += a.clusters) {
    typename Product<Arch, W, X, kTile>::Sums sums;
    clear_sums(sums);
    product.multiply(sums);
    const BlockPart tile = tile_of<kTile>(a, unit);
    if (!can_tma_store(kTile) || !a.tma_store) {
      add_up_and_write<Arch, kTile>(a, shared, tile, warp, sums);
      break;
    }
    if constexpr (can_tma_store(kTile)) {
      if (unit + a.clusters < a.units) product.start(tile_of<kTile>(a, unit + a.clusters));
      if (Shared::Operands::kScaled ? a.product.y_dtype == F16::kDtype : kIsSame<X, F16>) {
        write_boxes<Arch, F16, kTile>(a, shared, tile, warp, sums, next_box);
      } else {
        write_boxes<Arch, Bf16, kTile>(a, shared, tile, warp, sums, next_box);
      }
    }
  }
  if (can_tma_store(kTile) && threadIdx.x % kPairThreads == 0) ptx::tma_store_wait<0>();
  // No block may end while another can still arrive at its barriers, or read its sums.
  if (a.multicast_x || a.split_k > 1) ptx::cluster_sync_relaxed();
}

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = TilesShared<W, X, kTile>;
  // The warpgroup that loads gives the others most of its registers.
  constexpr int kGroups = Shared::kWarps / 4;
  constexpr bool kMovesRegisters = uses_wgmma(kTile) && kGroups > 1 && kTile.blocks_per_sm == 1;
  constexpr int kRegisters = 512 / (kGroups + 1) / 8 * 8;
  constexpr int kKept = kGroups == 2 ? 40 : 32;
  static_assert(kTile.warps == Shared::kWarps + 1 + kHelpingWarps, "the warps that load come last");
  static_assert(kTile.depth == 1 || Shared::Operands::kDecodes, "only decoding needs more warps");
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);

  constexpr u32 kUsers = kTile.rows / kMmaRows;
  if (threadIdx.x == Shared::kWarps * kWarpSize) ptx::prefetch_tensormap(a.x[a.product.tokens < kTile.tokens ? 1 : 0]);
  if (threadIdx.x == (Shared::kWarps + 1) * kWarpSize && a.tma_loads_w) ptx::prefetch_tensormap(a.w);
  init_pipelines(shared.small.inputs, threadIdx.x, 1, kUsers * (a.multicast_x ? 2 : 1));
  if constexpr (Shared::Operands::kDecodes || Shared::Operands::kStagesScales) {
    const bool copies = helpers_copy<W, X>(a);
    init_pipelines(shared.small.helped, threadIdx.x - 2 * kWarpSize, copies ? kThreadsOfStage<W, X, kTile> : 1,
                   kUsers * (copies ? kWarpSize : 1));
  }
  __syncthreads();
  if (a.multicast_x) ptx::cluster_sync_relaxed();
  if (!a.product.weights_ready) ptx::griddep_wait<Arch>();
  if (a.product.tile_list != nullptr && tile_of<kTile>(a, ptx::cluster_id()).tokens == 0) return;

  if (const int warp = ptx::warp_index(); warp < Shared::kWarps) {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<kRegisters + (kRegisters - kKept) / kGroups>();
    multiply_tiles<Arch>(a, shared, warp);
  } else {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<kKept>();
    load<Arch>(a, shared, warp - Shared::kWarps);
  }
}

}  // namespace kernlet::kernels::matmul_tiles
