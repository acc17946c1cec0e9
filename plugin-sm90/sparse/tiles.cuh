// Hopper's tiled product: of an expanded panel, or of 2:4 on the sparse tensor cores.
//
// Each warpgroup multiplies its rows of a, 64 at a time, by all of the tile's rows of b. The last one has the copy
// engine fill a ring, with a warp for each of a, b and the places. A block takes tile after tile, so the ring fills for
// the next while the sums go out.
#pragma once

#include "plugin-sm90/ptx/tma.cuh"
#include "plugin-sm90/ptx/wgmma_panels.cuh"
#include "plugin-sm90/ring.cuh"
#include "plugins/kernels/sparse/panel.cuh"

namespace kernlet::kernels::spmm_tiles {

using Arguments = PanelArguments;

// `visit` gets the first row and column of each of the block's tiles.
template <Tile kTile, class Visit>
__device__ __forceinline__ void for_each_tile(const Arguments& a, const Visit& visit) {
#pragma unroll 1
  for (u32 unit = ptx::cluster_index(); unit < a.row_tiles * a.column_tiles; unit += a.clusters) {
    const TileIndex tile(a, unit);
    visit(static_cast<int>(shares_b(kTile) ? 2 * tile.row + ptx::rank_in_cluster() : tile.row) * kTile.rows,
          static_cast<int>(tile.column) * kTile.tokens);
  }
}

// By one thread, for the operand of that map.
template <class A, class B, Tile kTile>
__device__ __forceinline__ void load(const Arguments& a, PanelShared<A, B, kTile>& shared, int map) {
  using Stage = PanelStage<A, B, kTile>;
  Cursor<kTile.stages> cursor;
  for_each_tile<kTile>(a, [&](int row, int column) {
#pragma unroll 1
    for (int step = 0; step < a.steps; ++step, cursor.advance()) {
      cursor.wait_until_empty(shared.barriers[0]);
      Stage& stage = shared.ring[cursor.stage];
      u64& filled = shared.barriers[0].filled[cursor.stage];
      ptx::arrive_expecting(filled, map == 0   ? kTile.rows * Stage::kRowBytes
                                    : map == 1 ? sizeof(stage.b)
                                               : Stage::kPlaceBytes);
      if (map == 0) {
        ptx::load_box(stage.a(0), a.maps[0], {0, row, step * Stage::kRowBytes}, filled);
      } else if (map == 2) {
        ptx::load_box(stage.places(0), a.maps[2], {0, row / kSlabRows, step * Stage::kWords}, filled);
      } else if constexpr (shares_b(kTile)) {
        const int half = static_cast<int>(ptx::rank_in_cluster()) * kTile.tokens / 2;
        ptx::load_box_for_both(stage.b + half * kBoxBytes, a.maps[1], {0, column + half, step * kBoxBytes}, filled);
      } else {
        ptx::load_box(stage.b, a.maps[1], {0, column, step * kBoxBytes}, filled);
      }
    }
  });
}

template <class Arch, class A, class B, Tile kTile>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Arguments& a, PanelShared<A, B, kTile>& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for_each_tile<kTile>(a_, [&](int row, int column) {
      Sums sums;
#pragma unroll
      for (auto& slab : sums) ptx::clear(slab);
      with_signs<B>(a_.a.is_signed, a_.b.is_signed,
                    [&]<bool kASign, bool kBSign> { multiply<kASign, kBSign>(sums, row); });
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        write_fragments<Arch, kTile.tokens>(
            a_, shared_.patches[warp_], row + own_row(slab), column, [&](int i) { return sums[slab][i]; }, fault_);
      }
    });
    report_if_any(a_.report, fault_);
  }

 private:
  using Stage = PanelStage<A, B, kTile>;
  using Sum = SumOf<B, B>;
  static constexpr int kSlabs = kTile.rows / kSlabRows / (kTile.warps - 4);
  using Sums = Sum[kSlabs][kTile.tokens / 2];

  [[nodiscard]] __device__ __forceinline__ int group_row(int slab) const {
    return (warp_ / 4 * kSlabs + slab) * kGroupRows;
  }
  [[nodiscard]] __device__ __forceinline__ int own_row(int slab) const {
    return group_row(slab) + warp_ % 4 * kSlabRows;
  }

  __device__ __forceinline__ void release(int stage) const {
    u64& emptied = shared_.barriers[0].emptied[stage];
    if constexpr (shares_b(kTile)) {
      if (ptx::lane_index() < 2) ptx::arrive_in_block(ptx::address_in_block(&emptied, ptx::lane_index()));
    } else if (ptx::lane_index() == 0) {
      ptx::arrive(emptied);
    }
  }

  // The places are in registers, which must not change while a product reads them. So only dense steps overlap.
  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void multiply(Sums& sums, int row) {
    constexpr int kTurns = Stage::kRowBytes / 32;
    int last = 0;
#pragma unroll 1
    for (int step = 0; step < a_.steps; ++step, cursor_.advance()) {
      cursor_.wait_until_filled(shared_.barriers[0]);
      Stage& stage = shared_.ring[cursor_.stage];
      uint2 places[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        places[slab] = Stage::kIsSparse
                           ? load_places<B>(a_, stage.places(own_row(slab)), row + own_row(slab), step, fault_)
                           : uint2{};
        if constexpr (Stage::kIsSparse) {
          ptx::hold(places[slab].x);
          ptx::hold(places[slab].y);
        }
      }
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < kTurns * kSlabs; ++i) {
        const int slab = i % kSlabs;
        const int turn = i / kSlabs;
        const u8* rows = stage.a(group_row(slab));
        const u64 left =
            ptx::advanced(Stage::kIsSparse ? ptx::describe_short_rows(rows) : ptx::describe_rows(rows), 2 * turn);
        const u64 right = ptx::advanced(ptx::describe_rows(stage.b), 8 / kTurns * turn);
        if (turn == 0) {
          ptx::panel_wgmma<B, Stage::kIsSparse, 0, kASign, kBSign>(sums[slab], left, right, places[slab].x);
        } else {
          ptx::panel_wgmma<B, Stage::kIsSparse, 1, kASign, kBSign>(sums[slab], left, right, places[slab].y);
        }
      }
      ptx::commit_products();
      ptx::wait_for_products<Stage::kIsSparse ? 0 : 1>(sums);
      if (Stage::kIsSparse || step > 0) release(Stage::kIsSparse ? cursor_.stage : last);
      last = cursor_.stage;
    }
    if constexpr (!Stage::kIsSparse) {
      ptx::wait_for_products<0>(sums);
      release(last);
    }
  }

  const Arguments& a_;
  PanelShared<A, B, kTile>& shared_;
  int warp_;
  Cursor<kTile.stages> cursor_;
  sparse::Fault fault_;
};

template <class Arch, class A, class B, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = PanelShared<A, B, kTile>;
  constexpr int kWarps = kTile.warps - 4;
  constexpr int kMaps = kIsSame<A, TwoOfFour> ? 3 : 2;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = ptx::warp_index();
  const bool loads = warp >= kWarps && warp < kWarps + kMaps && ptx::lane_index() == 0;
  if (loads) ptx::prefetch_map(a.maps[warp - kWarps]);
  init_rings(shared.barriers, threadIdx.x, kMaps, kWarps * (shares_b(kTile) ? 2 : 1));
  __syncthreads();
  if constexpr (shares_b(kTile)) ptx::meet_cluster();
  ptx::wait_for_previous_kernel<Arch>();

  if (warp < kWarps) {
    if constexpr (shares_b(kTile)) ptx::take_registers<232>();
    Multiplier<Arch, A, B, kTile>(a, shared, warp).run();
    // No block may end while the other can still arrive at its barriers.
    if constexpr (shares_b(kTile)) ptx::meet_cluster();
  } else {
    if constexpr (shares_b(kTile)) ptx::give_up_registers<40>();
    if (loads) load(a, shared, warp - kWarps);
  }
}

}  // namespace kernlet::kernels::spmm_tiles

// For SDDMM it makes the whole product, which is then sampled.
namespace kernlet::kernels {
namespace sddmm_tiles = spmm_tiles;
}  // namespace kernlet::kernels
