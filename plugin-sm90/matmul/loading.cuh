// The work of the tiled matmul's last four warps, which fill the rings. The first brings x, and weights that need no
// decoding. The others bring the weights that do, or the scales of 8-bit operands.
#pragma once

#include "plugin-sm90/matmul/schedule.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugins/families/matmul/kernels/decoders/slab.cuh"

namespace kernlet::kernels::matmul_tiles {

constexpr int kHelpingWarps = 3;
constexpr int kHelpingThreads = kHelpingWarps * kWarpSize;

// A short tile's stage takes less time to copy than to wait for and hand over, so each helping warp has its own stages.
template <class W, class X, MatmulTile kTile>
constexpr int kThreadsOfStage = OperandKinds<W, X>::kDecodes && kTile.rows <= 32 ? kWarpSize : kHelpingThreads;

// Calls `fill` for each stage of the turns' rings once it is free, with the tile, the turn, the stage and its first
// box. With several crews, each stage always has the same one, which thus sees its every phase.
template <MatmulTile kTile, int kStages, int kBoxesInStep, int kStageBoxes, int kCrews = 1, class Barriers, class Fill>
__device__ __forceinline__ void for_each_stage(const Arguments& a, Barriers (&rings)[kTile.depth], const Fill& fill,
                                               u32 crew = 0) {
  PipelineState<kStages> at;
  const Steps steps(a);
#pragma unroll 1
  for (u32 unit = ptx::cluster_id(); unit < a.units; unit += a.clusters) {
    const BlockPart tile = tile_of<kTile>(a, unit);
#pragma unroll 1
    for (int step = steps.first; step < steps.end; step += kTile.depth) {
#pragma unroll 1
      for (int box = step * kBoxesInStep; box < (step + 1) * kBoxesInStep; box += kStageBoxes, at.advance()) {
#pragma unroll 1
        for (int turn = 0; turn < kTile.depth && step + turn < steps.end; ++turn) {
          if (static_cast<u32>(at.stage * kTile.depth + turn) % kCrews != crew) continue;
          at.producer_acquire(rings[turn]);
          fill(tile, turn, at.stage, box + turn * kBoxesInStep);
        }
      }
    }
  }
}

// By one thread.
template <class W, class X, MatmulTile kTile>
__device__ __forceinline__ void load_boxes(const Arguments& a, TilesShared<W, X, kTile>& shared) {
  using Operands = OperandKinds<W, X>;
  constexpr int kBoxes = k_tiles_per_stage(kTile);
  const auto fill = [&](const BlockPart& tile, int turn, int stage, int box) {
    auto& rows = shared.rings.stages[turn][stage].rows;
    u64& filled = shared.small.inputs[turn].full[stage];
    const int token = static_cast<int>(tile.first_token);
    [[maybe_unused]] const int row = static_cast<int>(tile.first_row);
    const int column = box * Operands::kColumnsInBox;
    const int map = tile.tokens < kTile.tokens ? 1 : 0;
    ptx::mbarrier_arrive_expect_tx(filled, a.stage_bytes[map]);
    if constexpr (kIsSame<W, Transposed>) {
#pragma unroll
      for (int own = 0; own < kTile.rows; own += kWgmmaRows)
        ptx::tma_load(rows[kTile.tokens + own], a.w, {tile.expert, column, row + own}, filled);
    } else if constexpr (!Operands::kDecodes) {
      ptx::tma_load(rows[kTile.tokens], a.w, {tile.expert, row, column}, filled, a.reads_w_once);
    }
    if (uses_wgmma(kTile) && a.multicast_x) {
      const int share = static_cast<int>(ptx::cluster_ctarank()) * a.box_tokens[map];
      ptx::tma_load_multicast(rows[share], a.x[map], {0, token + share, column}, filled);
      return;
    }
#pragma unroll
    for (int i = 0; i < kBoxes; ++i)
      ptx::tma_load(rows[i * kTile.tokens], a.x[map], {0, token, column + i * kKTileColumns}, filled);
  };
  for_each_stage<kTile, TilesShared<W, X, kTile>::kStages, Operands::kDecodes ? kKTilesPerStep : 1, kBoxes>(
      a, shared.small.inputs, fill);
}

// By one thread. The map counts words of four bytes, and a box starts at a multiple of 16 bytes.
template <class W, class X, MatmulTile kTile>
__device__ __forceinline__ void load_mapped_weights(const Arguments& a, TilesShared<W, X, kTile>& shared) {
  using Layout = DecoderLayout<W>;
  int stages_begun = 0;
  const auto fill = [&](const BlockPart& tile, int turn, int stage, int step) {
    // The engine works in order, and the first boxes of x should not wait behind a whole ring of weights.
    if (stages_begun++ == kTile.depth) ptx::mbarrier_try_wait(shared.small.helped[0].full[0], 0);
    u64& filled = shared.small.helped[turn].full[stage];
    ptx::mbarrier_arrive_expect_tx(filled, kTile.rows * Layout::kMappedPitch);
    ptx::tma_load(shared.rings.stored[turn][stage], a.w,
                  {tile.expert, static_cast<int>(tile.first_row), step * Layout::kStepBytes / 16 * 4}, filled,
                  a.reads_w_once);
  };
  for_each_stage<kTile, TilesShared<W, X, kTile>::kStoredStages, 1, 1>(a, shared.small.helped, fill);
}

// By the helping warps, for rows that the copy engine cannot address. Rows that are a period apart start at the same
// place in a piece of 16 bytes, and a thread copies the same piece of each. Nothing past the matrix is copied.
template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void copy_weights(const Arguments& a, TilesShared<W, X, kTile>& shared, u32 thread) {
  using Layout = DecoderLayout<W>;
  constexpr int kPeriod = W::kBlockBytes % 2 == 0 ? 8 : 16;
  constexpr int kPiecesApart = kPeriod * Layout::kPitch / 16;
  constexpr int kCopies = kTile.rows / kPeriod;
  constexpr u32 kPlaces = kPeriod * Layout::kPieces;
  constexpr u32 kThreads = kThreadsOfStage<W, X, kTile>;
  constexpr int kCrews = kHelpingThreads / kThreads;
  const u32 member = kCrews > 1 ? thread % kThreads : thread;
  const u8* const codes = a.product.w.part<u8>(kCodes);
  const auto pitch = static_cast<u32>(a.product.w_pitch);
  const u32 apart = kPeriod * pitch;
  const u8* const end = codes + a.product.w.rows * a.product.w_pitch;
  const auto fill = [&](const BlockPart& tile, int turn, int stage, int step) {
    const u8* first = codes + tile.first_weight_row(a.product) * pitch + step * Layout::kStepBytes;
    const bool is_inside = end - first >= i64{kTile.rows - 1} * pitch + Layout::kPitch;
    const auto copy_place = [&](u32 place, bool is_whole) {
      const u32 row = place / Layout::kPieces;
      const u32 piece = place % Layout::kPieces;
      const u8* from = first + (row * pitch + piece * 16);
      from -= reinterpret_cast<u64>(from) % 16;
      auto* to = reinterpret_cast<uint4*>(shared.rings.stored[turn][stage][0].bytes + row * Layout::kPitch) + piece;
      if (is_whole) {
#pragma unroll
        for (int i = 0; i < kCopies; ++i, from += apart) ptx::cp_async_cg_16<Arch>(to + i * kPiecesApart, from, true);
        return;
      }
      const int left = static_cast<int>(end - from);
      const int whole = left < 16 ? 0 : static_cast<int>(static_cast<u32>(left - 16) / apart) + 1;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i < whole) ptx::cp_async_cg_16<Arch>(to + i * kPiecesApart, from + i * apart, true);
      }
      if (const int rest = left - whole * static_cast<int>(apart); rest > 0 && whole < kCopies)
        ptx::copy_tail_bytes(to + whole * kPiecesApart, from + whole * apart, rest);
    };
    if (kCrews > 1 && is_inside) {  // Unrolled, the places' addresses are worked out once for all stages.
#pragma unroll
      for (u32 round = 0; round < kPlaces; round += kThreads) {
        if (round + member < kPlaces) copy_place(round + member, true);
      }
    } else {
#pragma unroll 1
      for (u32 place = member; place < kPlaces; place += kThreads) copy_place(place, kCrews == 1 && is_inside);
    }
    ptx::cp_async_mbarrier_arrive(shared.small.helped[turn].full[stage]);
  };
  for_each_stage<kTile, TilesShared<W, X, kTile>::kStoredStages, 1, 1, kCrews>(a, shared.small.helped, fill,
                                                                               kCrews > 1 ? thread / kThreads : 0);
}

// By the helping warps. A stage holds the scale of each token and row, for one box or else for the whole tile.
template <class Arch, MatmulTile kTile, class Shared>
__device__ __forceinline__ void copy_scales(const Arguments& a, Shared& shared, int thread) {
  constexpr int kScales = kTile.tokens + kTile.rows;
  constexpr int kEach = divide_up(kScales, kHelpingThreads);
  const MatmulArguments& product = a.product;
  const Steps steps(a);
  const int end = product.scale_per_box ? steps.end : min(steps.first + 1, steps.end);
  auto& ring = shared.small.helped[0];
  PipelineState<Shared::kStages> at;
#pragma unroll 1
  for (u32 unit = ptx::cluster_id(); unit < a.units; unit += a.clusters) {
    const BlockPart tile = tile_of<kTile>(a, unit);
    // Outside the matrices, any scale will do.
    const auto find = [](const ScaleGrid& grid, i64 first, int index, int count) {
      return index < count ? grid.of_row(static_cast<u32>(first) + index) : grid.values;
    };
    const float* rows[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int own = i * kHelpingThreads + thread;
      rows[i] = own < kTile.tokens
                    ? find(product.x_scales, tile.first_token, own, tile.tokens)
                    : find(product.w_scales, tile.first_weight_row(product), own - kTile.tokens, tile.rows);
    }
#pragma unroll 1
    for (int box = steps.first; box < end; ++box, at.advance()) {
      const u32 columns[2] = {product.x_scales.column_of(box), product.w_scales.column_of(box)};
      at.producer_acquire(ring);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int own = i * kHelpingThreads + thread;
        if (own >= kScales) break;
        ptx::cp_async_ca_4<Arch>(reinterpret_cast<u32*>(shared.small.scales[at.stage]) + own,
                                 rows[i] + (own < kTile.tokens ? columns[0] : columns[1]), true);
      }
      ptx::cp_async_mbarrier_arrive(ring.full[at.stage]);
    }
  }
}

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void load(const Arguments& a, TilesShared<W, X, kTile>& shared, int warp) {
  if (warp == 0) {
    ptx::griddep_wait<Arch>();
    if (ptx::lane_index() == 0) load_boxes(a, shared);
    return;
  }
  [[maybe_unused]] const int thread = (warp - 1) * kWarpSize + ptx::lane_index();
  if constexpr (OperandKinds<W, X>::kStagesScales) {
    ptx::griddep_wait<Arch>();
    copy_scales<Arch, kTile>(a, shared, thread);
  } else if constexpr (OperandKinds<W, X>::kDecodes) {
    if (!helpers_copy<W, X>(a)) {
      if (warp == 1 && ptx::lane_index() == 0) load_mapped_weights(a, shared);
      return;
    }
    if constexpr (!DecoderLayout<W>::kAligned) copy_weights<Arch>(a, shared, thread);
  }
  ptx::cp_async_commit_group<Arch>();
  ptx::cp_async_wait_group<Arch, 0>();
}

}  // namespace kernlet::kernels::matmul_tiles
