// Hopper's matmul, for every number of tokens: a warp-specialized kernel on TMA and wgmma.
//
// The weights are wgmma's A operand, its 64-row side. A may come from registers, so quantized weights are decoded on
// the way, and a tile may have few tokens. Each consumer warpgroup multiplies 64 rows by all of the tile's
// tokens, and one producer warpgroup fills the pipelines. Tiles whose rows are no multiple of 64 use mma instead.
//
// Where there are too few tiles to fill the GPU, K is divided in two ways: between groups of warps in a block, which
// have a pipeline each (sliced-K), and between the blocks of a cluster (split-K).
#pragma once

#include "plugin-sm90/matmul/epilogue.cuh"
#include "plugin-sm90/matmul/mainloop.cuh"
#include "plugin-sm90/matmul/mainloop_decode.cuh"
#include "plugin-sm90/matmul/mainloop_fp8_blocks.cuh"
#include "plugin-sm90/matmul/mainloop_scaled.cuh"
#include "plugin-sm90/matmul/producer.cuh"

namespace kernlet::kernels::matmul_tiles {

// The work of a consumer warp.
template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void consume(const Arguments& args, TilesShared<W, X, kTile>& shared, int warp) {
  using Shared = TilesShared<W, X, kTile>;
  constexpr int kConsumerThreads = Shared::kConsumerWarps * kWarpSize;

  // Prologue. It reads only the weights' scales and tables, so it comes before the PDL wait.
  Mainloop<Arch, W, X, kTile> mainloop(args, shared, warp);
  u32 item = ptx::cluster_id();
  mainloop.prefetch(work_tile<kTile>(args, item));
  if constexpr (Shared::Operands::kDecodes) {
    if constexpr (W::kTableSize > 0 || Shared::Operands::kScaled) {
      Mainloop<Arch, W, X, kTile>::OwnDecoder::fill_tables(args.matmul.w, shared.small.tables, kConsumerThreads);
      ptx::bar_sync<kConsumerThreads>(kConsumerBarrier);
    }
  }
  ptx::griddep_wait<Arch>();

  // epilogue_reduce overwrites the stages, so it ends the loop. With the others the kernel is persistent.
  int next_buffer = 0;
  bool has_tile = true;
#pragma unroll 1
  for (; has_tile; item += args.clusters) {
    typename Mainloop<Arch, W, X, kTile>::Accumulators acc;
    zero_accumulators(acc);
    if (warp * kMmaRows % kTile.rows < tile_rows<kTile>(args)) mainloop.run(acc);
    const WorkTile tile = work_tile<kTile>(args, item);
    if (!can_persist(kTile) || args.epilogue == Epilogue::kReduce) {
      epilogue_reduce<Arch, kTile>(args, shared, tile, warp, acc);
      break;
    }
    if constexpr (can_persist(kTile)) {
      has_tile = item + args.clusters < args.items;
      if (has_tile) {
        const WorkTile next = work_tile<kTile>(args, item + args.clusters);
        has_tile = next.tokens > 0;
        mainloop.prefetch(next);
      }
      const auto store = [&]<class T>(T) {
        if constexpr (can_tma_store(kTile) && sizeof(T) == 2) {
          if (args.epilogue == Epilogue::kTma)
            return epilogue_tma<Arch, T, kTile>(args, shared, tile, warp, acc, next_buffer);
        }
        epilogue_direct<Arch, T, kTile>(args.matmul, tile, warp, acc);
      };
      if (args.matmul.y_dtype == F32::kDtype) {
        store(F32{});
      } else if (Shared::Operands::kScaled ? args.matmul.y_dtype == F16::kDtype : kIsSame<X, F16>) {
        store(F16{});
      } else {
        store(Bf16{});
      }
    }
  }

  // A block must not exit while TMA reads its buffers, or while another block can still arrive at its mbarriers or read
  // its partial sums.
  if (can_tma_store(kTile) && threadIdx.x % kWarpPairThreads == 0) ptx::tma_store_wait<0>();
  if (args.multicast_x || args.split_k > 1) ptx::cluster_sync_relaxed();
}

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Shared = TilesShared<W, X, kTile>;
  constexpr int kConsumerWarps = Shared::kConsumerWarps;
  constexpr int kConsumerGroups = kConsumerWarps / kWarpgroupWarps;
  static_assert(kTile.warps == kConsumerWarps + 1 + kCopyWarps, "the producer warpgroup follows the consumers");
  static_assert(kTile.k_slices == 1 || Shared::Operands::kDecodes, "only decoding gains from sliced-K");
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");

  // The producer warpgroup gives most of its registers to the consumers. The block's warpgroups share an SM's 65536
  // registers, 512 for each of a warpgroup's threads, and setmaxnreg takes multiples of 8.
  constexpr bool kMovesRegisters = uses_wgmma(kTile) && kConsumerGroups > 1 && kTile.blocks_per_sm == 1;
  constexpr int kRegistersAtLaunch = 65536 / kWarpgroupThreads / (kConsumerGroups + 1) / 8 * 8;
  constexpr int kProducerRegisters = kConsumerGroups == 2 ? 40 : 32;

  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);

  // Prefetch the tensor maps, each by the thread that will use it.
  if (threadIdx.x == kConsumerWarps * kWarpSize)
    ptx::prefetch_tensormap(args.x[args.matmul.tokens <= args.few_tokens ? 1 : 0]);
  if (threadIdx.x == (kConsumerWarps + 1) * kWarpSize && args.tma_loads_w) ptx::prefetch_tensormap(args.w);

  // Initialize the mbarriers: the main pipelines' from warp 0 on, and the side pipelines' from warp 2 on. A multicast
  // stage is empty only when the consumers of both blocks have released it.
  const u32 slice_warps = tile_rows<kTile>(args) / kMmaRows;
  init_pipelines(shared.small.main, threadIdx.x, 1, slice_warps * (args.multicast_x ? 2 : 1));
  if constexpr (Shared::Operands::kDecodes || Shared::Operands::kStagesScales) {
    const bool by_cp_async = side_uses_cp_async<W, X>(args);
    init_pipelines(shared.small.side, threadIdx.x - 2 * kWarpSize, by_cp_async ? kCopyTeamThreads<W, X, kTile> : 1,
                   slice_warps * (by_cp_async ? kWarpSize : 1));
  }
  __syncthreads();
  if (args.multicast_x) ptx::cluster_sync_relaxed();  // A multicast signals the other block's mbarriers too.

  // PDL: ready weights may be loaded while the previous kernel runs. Each role waits again before it touches x or y.
  if (!args.matmul.weights_ready) ptx::griddep_wait<Arch>();
  if (args.matmul.tile_list != nullptr && work_tile<kTile>(args, ptx::cluster_id()).tokens == 0) return;

  // Consumer warps, then producer warps.
  if (const int warp = ptx::warp_index(); warp < kConsumerWarps) {
    if constexpr (kMovesRegisters)
      ptx::setmaxnreg_inc<kRegistersAtLaunch + (kRegistersAtLaunch - kProducerRegisters) / kConsumerGroups>();
    consume<Arch>(args, shared, warp);
  } else {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<kProducerRegisters>();
    produce<Arch>(args, shared, warp - kConsumerWarps);
  }
}

}  // namespace kernlet::kernels::matmul_tiles
