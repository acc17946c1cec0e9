// The producer warpgroup of matmul_tiles. Its first warp fills the main pipeline by TMA, with x and with weights that
// need no decoding. The other three, the copy warps, fill the side pipeline, with packed weights or with the scales of
// 8-bit or split operands.
#pragma once

#include "plugin-sm90/matmul/scheduler.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugins/families/matmul/kernels/decoders/slab.cuh"

namespace kernlet::kernels::matmul_tiles {

constexpr int kCopyWarps = kWarpgroupWarps - 1;
constexpr int kCopyThreads = kCopyWarps * kWarpSize;

// A team is the threads that copy one stage. For a tile of few rows the mbarriers take longer than the copy, so each
// copy warp is a team with stages of its own.
template <class W, class X, MatmulTile kTile>
constexpr int kCopyTeamThreads = OperandKinds<W, X>::kDecodes && kTile.rows <= 32 ? kWarpSize : kCopyThreads;

// Acquires each stage of the slices' pipelines in the consumers' order, and calls fill(tile, slice, stage, k). `k` is
// where the stage starts along K, in units of which a step has kPerStep and a stage kPerStage.
//
// A stage always belongs to the same team. A team that skipped one of its phases could mistake the parity.
template <MatmulTile kTile, int kStages, int kPerStep, int kPerStage, int kTeams = 1, class Barriers, class Fill>
__device__ __forceinline__ void for_each_stage(const Arguments& args, Barriers (&pipelines)[kTile.k_slices],
                                               const Fill& fill, u32 team = 0) {
  PipelineState<kStages> state;
  const StepRange steps(args);
#pragma unroll 1
  for (u32 item = ptx::cluster_id(); item < args.items; item += args.clusters) {
    const WorkTile tile = work_tile<kTile>(args, item);
    if (tile.tokens == 0) break;
#pragma unroll 1
    for (int step = steps.first; step < steps.end; step += kTile.k_slices) {
#pragma unroll 1
      for (int k = step * kPerStep; k < (step + 1) * kPerStep; k += kPerStage, state.advance()) {
#pragma unroll 1
        for (int slice = 0; slice < kTile.k_slices && step + slice < steps.end; ++slice) {
          if (static_cast<u32>(state.stage * kTile.k_slices + slice) % kTeams != team) continue;
          state.producer_acquire(pipelines[slice]);
          fill(tile, slice, state.stage, k + slice * kPerStep);
        }
      }
    }
  }
}

// One thread fills the main pipeline.
template <class W, class X, MatmulTile kTile>
__device__ __forceinline__ void tma_load_k_tiles(const Arguments& args, TilesShared<W, X, kTile>& shared) {
  using Operands = OperandKinds<W, X>;
  constexpr int kKTiles = k_tiles_per_stage(kTile);
  const auto fill = [&](const WorkTile& tile, int slice, int stage, int k_tile) {
    auto& rows = shared.buffers.stages[slice][stage].rows;
    u64& full = shared.small.main[slice].full[stage];
    const int token = static_cast<int>(tile.first_token);
    [[maybe_unused]] const int row = static_cast<int>(tile.first_row);
    const int column = k_tile * Operands::kColumnsPerKTile;
    const int map = tile.tokens <= args.few_tokens ? 1 : 0;
    ptx::mbarrier_arrive_expect_tx(full, args.expect_tx_bytes[map]);

    // The weights go after the tokens.
    if constexpr (kIsSame<W, Transposed>) {
#pragma unroll
      for (int first = 0; first < kTile.rows; first += kWgmmaRows)
        ptx::tma_load(rows[kTile.tokens + first], args.w, {tile.expert, column, row + first}, full);
    } else if constexpr (!Operands::kDecodes) {
      ptx::tma_load(rows[kTile.tokens], args.w, {tile.expert, row, column}, full, args.reads_w_once);
    }

    // With multicast, each block loads half of the tokens for both.
    if (uses_wgmma(kTile) && args.multicast_x) {
      const int first = static_cast<int>(ptx::cluster_ctarank()) * args.tma_box_tokens[map];
      ptx::tma_load_multicast(rows[first], args.x[map], {0, token + first, column}, full);
      return;
    }
#pragma unroll
    for (int i = 0; i < kKTiles; ++i)
      ptx::tma_load(rows[i * kTile.tokens], args.x[map], {0, token, column + i * kKTileColumns}, full);
  };
  for_each_stage<kTile, TilesShared<W, X, kTile>::kStages, Operands::kStepKTiles, kKTiles>(args, shared.small.main,
                                                                                           fill);
}

// One thread fills the side pipeline with packed weights. Their tensor map counts 4-byte words, and a TMA box must
// start at a multiple of 16 bytes.
template <class W, class X, MatmulTile kTile>
__device__ __forceinline__ void tma_load_packed(const Arguments& args, TilesShared<W, X, kTile>& shared) {
  using Layout = DecoderLayout<W>;
  int stages_begun = 0;
  const auto fill = [&](const WorkTile& tile, int slice, int stage, int step) {
    // TMA serves requests in order. This pause keeps the first k-tiles of x from queueing behind every weight stage.
    if (stages_begun++ == kTile.k_slices) ptx::mbarrier_try_wait(shared.small.side[0].full[0], 0);
    u64& full = shared.small.side[slice].full[stage];
    ptx::mbarrier_arrive_expect_tx(full, tile_rows<kTile>(args) * Layout::kTmaPitch);
    ptx::tma_load(shared.buffers.packed[slice][stage], args.w,
                  {tile.expert, static_cast<int>(tile.first_row), step * Layout::kStepBytes / 16 * 4}, full,
                  args.reads_w_once);
  };
  for_each_stage<kTile, TilesShared<W, X, kTile>::kPackedStages, 1, 1>(args, shared.small.side, fill);
}

// Copies chunks that are `from_stride` bytes apart to chunks that are kToStride apart.
template <class Arch, int kMostCopies, int kToStride>
__device__ __forceinline__ void cp_async_strided(uint4* to, const u8* from, u32 from_stride, int copies) {
#pragma unroll
  for (int i = 0; i < kMostCopies; ++i, from += from_stride) {
    if (i < copies) ptx::cp_async_cg_16<Arch>(to + i * kToStride, from, true);
  }
}

// The copy warps fill the side pipeline with packed weights whose pitch is no multiple of 16 bytes, which TMA cannot
// address. Rows that are kPeriod apart start at the same offset in a 16-byte chunk. So a thread takes a slot, one chunk
// of one of the first kPeriod rows, and copies that chunk of every kPeriod-th row. Nothing past the matrix is read.
template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void cp_async_packed(const Arguments& args, TilesShared<W, X, kTile>& shared, u32 thread) {
  using Layout = DecoderLayout<W>;
  constexpr int kPeriod = W::kBlockBytes % 2 == 0 ? 8 : 16;
  constexpr int kPeriodChunks = kPeriod * Layout::kPitch / 16;  // In shared memory.
  constexpr int kCopiesPerSlot = kTile.rows / kPeriod;
  constexpr u32 kSlots = kPeriod * Layout::kChunks;
  constexpr u32 kThreads = kCopyTeamThreads<W, X, kTile>;
  constexpr int kTeams = kCopyThreads / kThreads;
  const u32 member = kTeams > 1 ? thread % kThreads : thread;
  const u8* const codes = args.matmul.w.part<u8>(kCodes);
  const auto pitch = static_cast<u32>(args.matmul.w_pitch);
  const u32 period_bytes = kPeriod * pitch;  // In global memory.
  const int copies = tile_rows<kTile>(args) / kPeriod;
  const u8* const end = codes + args.matmul.w.rows * args.matmul.w_pitch;
  const auto fill = [&](const WorkTile& tile, int slice, int stage, int step) {
    const u8* first = codes + tile.first_weight_row(args.matmul) * pitch + step * Layout::kStepBytes;
    const bool is_inside = end - first >= i64{kTile.rows - 1} * pitch + Layout::kPitch;
    const auto copy_slot = [&](u32 slot, bool skips_bounds) {
      const u32 row = slot / Layout::kChunks;
      const u32 chunk = slot % Layout::kChunks;
      const u8* from = first + (row * pitch + chunk * 16);
      from -= reinterpret_cast<u64>(from) % 16;
      auto* to = reinterpret_cast<uint4*>(shared.buffers.packed[slice][stage][0].bytes + row * Layout::kPitch) + chunk;
      if (skips_bounds) return cp_async_strided<Arch, kCopiesPerSlot, kPeriodChunks>(to, from, period_bytes, copies);
      // Near the end of the matrix: the chunks that lie wholly inside it, and then one that crosses its end.
      const int left = static_cast<int>(end - from);
      const int whole = left < 16 ? 0 : static_cast<int>(static_cast<u32>(left - 16) / period_bytes) + 1;
#pragma unroll
      for (int i = 0; i < kCopiesPerSlot; ++i) {
        if (i < whole && i < copies) ptx::cp_async_cg_16<Arch>(to + i * kPeriodChunks, from + i * period_bytes, true);
      }
      if (const int rest = left - whole * static_cast<int>(period_bytes); rest > 0 && whole < copies)
        ptx::copy_tail_bytes(to + whole * kPeriodChunks, from + whole * period_bytes, rest);
    };
    if (kTeams > 1 && is_inside) {  // Unrolling lets the compiler compute the slots' offsets once for all stages.
#pragma unroll
      for (u32 round = 0; round < kSlots; round += kThreads) {
        if (round + member < kSlots) copy_slot(round + member, true);
      }
    } else {
#pragma unroll 1
      for (u32 slot = member; slot < kSlots; slot += kThreads) copy_slot(slot, kTeams == 1 && is_inside);
    }
    ptx::cp_async_mbarrier_arrive(shared.small.side[slice].full[stage]);
  };
  for_each_stage<kTile, TilesShared<W, X, kTile>::kPackedStages, 1, 1, kTeams>(args, shared.small.side, fill,
                                                                               kTeams > 1 ? thread / kThreads : 0);
}

// The copy warps fill the side pipeline with the operands' scales. A stage holds one for each token and then
// one for each row. There is a stage for each k-tile if scales change along K, and otherwise one for the whole tile.
template <class Arch, MatmulTile kTile, class Shared>
__device__ __forceinline__ void cp_async_scales(const Arguments& args, Shared& shared, int thread) {
  constexpr int kScales = kTile.tokens + kTile.rows;
  constexpr int kPerThread = divide_up(kScales, kCopyThreads);
  const MatmulArguments& matmul = args.matmul;
  const StepRange steps(args);
  const int end = matmul.scale_per_k_tile ? steps.end : min(steps.first + 1, steps.end);
  auto& pipeline = shared.small.side[0];
  PipelineState<Shared::kStages> state;
#pragma unroll 1
  for (u32 item = ptx::cluster_id(); item < args.items; item += args.clusters) {
    const WorkTile tile = work_tile<kTile>(args, item);
    if (tile.tokens == 0) break;
    // The outputs of a token or row outside its matrix are not stored, so it takes the first scale.
    const auto find = [](const ScaleGrid& grid, i64 first, int index, int count) {
      return index < count ? grid.of_row(static_cast<u32>(first) + index) : grid.values;
    };
    const float* rows[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int index = i * kCopyThreads + thread;
      rows[i] = index < kTile.tokens
                    ? find(matmul.x_scales, tile.first_token, index, tile.tokens)
                    : find(matmul.w_scales, tile.first_weight_row(matmul), index - kTile.tokens, tile.rows);
    }
#pragma unroll 1
    for (int k_tile = steps.first; k_tile < end; ++k_tile, state.advance()) {
      const u32 columns[2] = {matmul.x_scales.column_of(k_tile), matmul.w_scales.column_of(k_tile)};
      state.producer_acquire(pipeline);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int index = i * kCopyThreads + thread;
        if (index >= kScales) break;
        ptx::cp_async_ca_4<Arch>(reinterpret_cast<u32*>(shared.small.scales[state.stage]) + index,
                                 rows[i] + (index < kTile.tokens ? columns[0] : columns[1]), true);
      }
      ptx::cp_async_mbarrier_arrive(pipeline.full[state.stage]);
    }
  }
}

// The work of a producer warp. `warp` counts from the first of them. The previous kernel may have written x and its
// scales, so those loads follow a PDL wait.
template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void produce(const Arguments& args, TilesShared<W, X, kTile>& shared, int warp) {
  if (warp == 0) {
    ptx::griddep_wait<Arch>();
    if (ptx::lane_index() == 0) tma_load_k_tiles(args, shared);
    return;
  }
  [[maybe_unused]] const int thread = (warp - 1) * kWarpSize + ptx::lane_index();
  if constexpr (OperandKinds<W, X>::kStagesScales) {
    ptx::griddep_wait<Arch>();
    cp_async_scales<Arch, kTile>(args, shared, thread);
  } else if constexpr (OperandKinds<W, X>::kDecodes) {
    if (!side_uses_cp_async<W, X>(args)) {
      if (warp == 1 && ptx::lane_index() == 0) tma_load_packed(args, shared);
      return;
    }
    if constexpr (!DecoderLayout<W>::kAligned) cp_async_packed<Arch>(args, shared, thread);
  }
  // A thread must not exit with copies in flight.
  ptx::cp_async_commit_group<Arch>();
  ptx::cp_async_wait_group<Arch, 0>();
}

}  // namespace kernlet::kernels::matmul_tiles
