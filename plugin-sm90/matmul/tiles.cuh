// Matmul by dense weights, in tiles. Each block stays on its multiprocessor and takes tile after tile.
//
// One thread has the copy engine fill a ring of stages, and each warpgroup multiplies 64 rows of weights by all of the
// tile's tokens. Weights are on the 64-row side of the wgmma, so the tile may have few tokens. The blocks of a cluster
// take neighbouring rows and the same tokens, and each loads a share of those for all.
#pragma once

#include "plugin-sm90/matmul/tile_output.cuh"
#include "plugin-sm90/ptx/wgmma.cuh"

namespace kernlet::kernels::matmul_tiles {

using Arguments = TilesArguments;

// A place in the ring.
template <int kStages>
struct Cursor {
  int stage = 0;
  u32 parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

// Calls `visit` with the first token and row of each of this block's tiles. Tokens vary fastest, within bands of 4096,
// so that the blocks that run together share what they read.
template <Tile kTile, class Visitor>
__device__ __forceinline__ void for_each_tile(const Arguments& a, const Visitor& visit) {
  constexpr u32 kBand = 4096 / kTile.tokens;
  const u32 band_tiles = lesser(kBand, a.token_tiles) * a.row_tiles;
#pragma unroll 1
  for (u32 tile = blockIdx.x / kTile.cluster; tile < a.token_tiles * a.row_tiles; tile += gridDim.x / kTile.cluster) {
    const u32 first = tile / band_tiles * kBand;
    const u32 width = lesser(kBand, a.token_tiles - first);
    const u32 inside = tile % band_tiles;
    visit((first + inside % width) * kTile.tokens,
          (inside / width * kTile.cluster + blockIdx.x % kTile.cluster) * kTile.rows);
  }
}

template <Tile kTile>
__device__ __forceinline__ void load_tiles(const Arguments& a, TilesShared<kTile>& shared) {
  const int share = blockIdx.x % kTile.cluster * (kTile.tokens / kTile.cluster);
  const int columns = static_cast<int>(a.product.columns);
  Cursor<kTile.stages> at;
  for_each_tile<kTile>(a, [&](int token, int row) {
#pragma unroll 1
    for (int column = 0; column < columns; column += kBoxColumns, at.advance()) {
      auto& stage = shared.stages[at.stage];
      u64& filled = shared.filled[at.stage];
      ptx::wait_for_phase(shared.emptied[at.stage], at.parity ^ 1);
      ptx::arrive_expecting(filled, sizeof(stage));
      ptx::load_box<1>(stage.w, a.w, row, column, filled);
      ptx::load_box<kTile.cluster>(stage.x[share], a.x, token + share, column, filled);
    }
  });
}

template <class Arch, class T, Tile kTile>
__device__ __forceinline__ void multiply_tiles(const Arguments& a, TilesShared<kTile>& shared, int group) {
  const int columns = static_cast<int>(a.product.columns);
  const int lane = ptx::lane_index();
  const auto release = [&](int stage) {
    if (lane < kTile.cluster) ptx::arrive<kTile.cluster>(shared.emptied[stage], lane);
  };
  TileOutput<Arch, T, kTile> output(a, shared.outputs[group], group);
  Cursor<kTile.stages> at;
  float sums[kTile.tokens / 2] = {};
  for_each_tile<kTile>(a, [&](int token, int row) {
    int previous = 0;
#pragma unroll 1
    for (int column = 0; column < columns; column += kBoxColumns, at.advance()) {
      const u64 w = ptx::describe_rows(shared.stages[at.stage].w[group * kGroupRows]);
      const u64 x = ptx::describe_rows(shared.stages[at.stage].x);
      ptx::wait_for_phase(shared.filled[at.stage], at.parity);
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < kBoxColumns / 16; ++step)
        ptx::wgmma<T>(sums, w + 2 * step, x + 2 * step, step > 0 || column > 0);
      ptx::commit_products();
      ptx::wait_for_products<1>(sums);
      if (column > 0) release(previous);
      previous = at.stage;
    }
    ptx::wait_for_products<0>(sums);
    release(previous);
    output.write(sums, token, row + group * kGroupRows);
  });
  output.finish();
}

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kMultiplyingWarps = kTile.rows / kGroupRows * 4;
  static_assert(kTile.warps == kMultiplyingWarps + 1, "a warpgroup for each 64 rows, and then the warp that loads");
  static_assert(sizeof(TilesShared<kTile>) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<TilesShared<kTile>*>(shared_bytes);
  const bool loads = threadIdx.x == kMultiplyingWarps * kWarpSize;
  if (loads) {
    ptx::prefetch_map(a.x);
    ptx::prefetch_map(a.w);
    for (int stage = 0; stage < kTile.stages; ++stage) {
      ptx::init_barrier(shared.filled[stage], 1);
      ptx::init_barrier(shared.emptied[stage], kMultiplyingWarps * kTile.cluster);
    }
    ptx::publish_barriers();
  }
  ptx::sync_cluster<kTile.cluster>();
  ptx::wait_for_previous_kernel<Arch>();

  if (const int warp = ptx::warp_index(); warp < kMultiplyingWarps) {
    multiply_tiles<Arch, T>(a, shared, warp / 4);
  } else if (loads) {
    load_tiles(a, shared);
  }
  // No block may end while another can still arrive at its barriers.
  if constexpr (kTile.cluster > 1) ptx::sync_cluster<kTile.cluster>();
}

}  // namespace kernlet::kernels::matmul_tiles
