// Hopper's tiled product: of an expanded panel, or of 2:4 on the sparse tensor cores.
//
// Each warpgroup multiplies its rows of a, 64 at a time, by all of the tile's rows of b. The last one has the copy
// engine fill a ring, with a warp for each of a, b and the places. A block takes tile after tile, so the ring fills for
// the next while the sums go out.
#pragma once

#include "plugin-sm90/pipeline.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugin-sm90/ptx/wgmma_panels.cuh"
#include "plugins/families/sparse/kernels/panel.cuh"

namespace kernlet::kernels::spmm_tiles {

using Arguments = PanelArguments;

// `visit` gets the first row and column of each of the block's tiles.
template <SparseTile kTile, class Visit>
__device__ __forceinline__ void for_each_tile(const Arguments& a, const Visit& visit) {
#pragma unroll 1
  for (u32 unit = ptx::cluster_id(); unit < a.row_tiles * a.column_tiles; unit += a.clusters) {
    const TileIndex tile(a, unit);
    visit(static_cast<int>(multicasts_b(kTile) ? 2 * tile.row + ptx::cluster_ctarank() : tile.row) * kTile.rows,
          static_cast<int>(tile.column) * kTile.tokens);
  }
}

// By one thread, for the operand of that map.
template <class A, class B, SparseTile kTile>
__device__ __forceinline__ void load(const Arguments& a, PanelShared<A, B, kTile>& shared, int map) {
  using Stage = PanelStage<A, B, kTile>;
  PipelineState<kTile.stages> cursor;
  for_each_tile<kTile>(a, [&](int row, int column) {
#pragma unroll 1
    for (int step = 0; step < round_up(a.steps, kTile.depth); ++step, cursor.advance()) {
      cursor.producer_acquire(shared.barriers[0]);
      Stage& stage = shared.ring[cursor.stage];
      u64& filled = shared.barriers[0].full[cursor.stage];
      ptx::mbarrier_arrive_expect_tx(filled, map == 0   ? kTile.rows * Stage::kRowBytes
                                             : map == 1 ? sizeof(stage.b)
                                                        : Stage::kPlaceBytes);
      if (map == 0) {
        ptx::tma_load(stage.a(0), a.maps[0], {0, row, step * Stage::kRowBytes}, filled);
      } else if (map == 2) {
        ptx::tma_load(stage.places(0), a.maps[2], {0, row / kMmaRows, step * Stage::kWords}, filled);
      } else if constexpr (multicasts_b(kTile)) {
        const int half = static_cast<int>(ptx::cluster_ctarank()) * kTile.tokens / 2;
        ptx::tma_load_multicast(stage.b + half * kKTileBytes, a.maps[1], {0, column + half, step * kKTileBytes},
                                filled);
      } else {
        ptx::tma_load(stage.b, a.maps[1], {0, column, step * kKTileBytes}, filled);
      }
    }
  });
}

template <class Arch, class A, class B, SparseTile kTile>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Arguments& a, PanelShared<A, B, kTile>& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for_each_tile<kTile>(a_, [&](int row, int column) {
      Sums sums;
#pragma unroll
      for (auto& slab : sums) ptx::zero_accumulators(slab);
      with_signs<B>(a_.a.is_signed, a_.b.is_signed, [&]<bool kASign, bool kBSign> { multiply<kASign, kBSign>(sums); });
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        write_fragments<Arch, B, kTile.tokens>(
            a_, shared_.patches[warp_], row + own_row(slab), column, [&](int i) { return sums[slab][i]; }, fault_);
      }
      if (__all_sync(ptx::kFullMask, are_sound_ ? 1 : 0) != 0) return;
      for (int slab = 0; slab < kSlabs; ++slab)
        find_faulty_places(a_, row + own_row(slab), column, kTile.tokens, fault_);
      are_sound_ = true;
    });
    report_if_any(a_.report, fault_);
  }

 private:
  using Stage = PanelStage<A, B, kTile>;
  using Sum = SumOf<B, B>;
  static constexpr int kSlabs = kTile.rows / kMmaRows / (kTile.warps - 4);
  using Sums = Sum[kSlabs][kTile.tokens / 2];
  using Places = u32[kSlabs][2];

  [[nodiscard]] __device__ __forceinline__ int group_row(int slab) const {
    return (warp_ / 4 * kSlabs + slab) * kWgmmaRows;
  }
  [[nodiscard]] __device__ __forceinline__ int own_row(int slab) const {
    return group_row(slab) + warp_ % 4 * kMmaRows;
  }

  __device__ __forceinline__ void release(int stage) const {
    u64& emptied = shared_.barriers[0].empty[stage];
    if constexpr (multicasts_b(kTile)) {
      if (ptx::lane_index() < 2) ptx::mbarrier_arrive_cluster(ptx::mapa(&emptied, ptx::lane_index()));
    } else if (ptx::lane_index() == 0) {
      ptx::mbarrier_arrive(emptied);
    }
  }

  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void start_products(Sums& sums, Stage& stage, const Places& places) const {
    constexpr int kTurns = Stage::kRowBytes / 32;
#pragma unroll
    for (int i = 0; i < kTurns * kSlabs; ++i) {
      const int slab = i % kSlabs;
      const int turn = i / kSlabs;
      const u8* rows = stage.a(group_row(slab));
      const u64 left = ptx::advance_descriptor(
          Stage::kIsSparse ? ptx::wgmma_descriptor_64b(rows) : ptx::wgmma_descriptor_128b(rows), 2 * turn);
      const u64 right = ptx::advance_descriptor(ptx::wgmma_descriptor_128b(stage.b), 8 / kTurns * turn);
      if (turn == 0) {
        ptx::wgmma_dense_or_sp<B, Stage::kIsSparse, 0, kASign, kBSign>(sums[slab], left, right, places[slab][0]);
      } else {
        ptx::wgmma_dense_or_sp<B, Stage::kIsSparse, 1, kASign, kBSign>(sums[slab], left, right, places[slab][1]);
      }
    }
  }

  // Each step starts before the last has ended.
  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void multiply(Sums& sums)
    requires(!Stage::kIsSparse)
  {
    int last = 0;
#pragma unroll 1
    for (int step = 0; step < a_.steps; ++step, cursor_.advance()) {
      cursor_.consumer_wait(shared_.barriers[0]);
      ptx::wgmma_fence();
      start_products<kASign, kBSign>(sums, shared_.ring[cursor_.stage], {});
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>(sums);
      if (step > 0) release(last);
      last = cursor_.stage;
    }
    ptx::wgmma_wait_group<0>(sums);
    release(last);
  }

  // The places are in registers, which must not change while a product runs. So a small tile starts `depth` steps at
  // once. Those past the end have zeros.
  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void multiply(Sums& sums)
    requires Stage::kIsSparse
  {
    static_assert(kTile.stages % kTile.depth == 0, "those steps do not wrap around the ring");
#pragma unroll 1
    for (int step = 0; step < a_.steps; step += kTile.depth) {
      const int first = cursor_.stage;
      Places places[kTile.depth];
#pragma unroll
      for (int i = 0; i < kTile.depth; ++i) {
        cursor_.consumer_wait(shared_.barriers[0]);
        cursor_.advance(i + 1 == kTile.depth);
        bool are_sound = true;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const uint2 own = load_places<B>(shared_.ring[first + i].places(own_row(slab)), are_sound);
          places[i][slab][0] = own.x;
          places[i][slab][1] = own.y;
        }
        are_sound_ &= are_sound || (i > 0 && step + i >= a_.steps);
      }
      ptx::fence_operand(places);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kTile.depth; ++i) start_products<kASign, kBSign>(sums, shared_.ring[first + i], places[i]);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<0>(sums);
#pragma unroll
      for (int i = 0; i < kTile.depth; ++i) release(first + i);
    }
  }

  const Arguments& a_;
  PanelShared<A, B, kTile>& shared_;
  int warp_;
  PipelineState<kTile.stages> cursor_;
  sparse::Fault fault_;
  bool are_sound_ = true;  // The places of this tile.
};

template <class Arch, class A, class B, SparseTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = PanelShared<A, B, kTile>;
  constexpr int kWarps = kTile.warps - 4;
  constexpr int kMaps = kIsSame<A, TwoOfFour> ? 3 : 2;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = ptx::warp_index();
  const bool loads = warp >= kWarps && warp < kWarps + kMaps && ptx::lane_index() == 0;
  if (loads) ptx::prefetch_tensormap(a.maps[warp - kWarps]);
  init_pipelines(shared.barriers, threadIdx.x, kMaps, kWarps * (multicasts_b(kTile) ? 2 : 1));
  __syncthreads();
  if constexpr (multicasts_b(kTile)) ptx::cluster_sync_relaxed();
  ptx::griddep_wait<Arch>();

  if (warp < kWarps) {
    if constexpr (multicasts_b(kTile)) ptx::setmaxnreg_inc<232>();
    Multiplier<Arch, A, B, kTile>(a, shared, warp).run();
    // No block may end while the other can still arrive at its barriers.
    if constexpr (multicasts_b(kTile)) ptx::cluster_sync_relaxed();
  } else {
    if constexpr (multicasts_b(kTile)) ptx::setmaxnreg_dec<40>();
    if (loads) load(a, shared, warp - kWarps);
  }
}

}  // namespace kernlet::kernels::spmm_tiles

// For SDDMM it makes the whole product, which is then sampled.
namespace kernlet::kernels {
namespace sddmm_tiles = spmm_tiles;
}  // namespace kernlet::kernels
