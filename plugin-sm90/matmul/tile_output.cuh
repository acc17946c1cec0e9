// Writes the tiled matmul's sums. They are rows by tokens and y is tokens by rows, so they turn in shared memory.
#pragma once

#include "plugin-sm90/matmul/schedule.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugins/kernels/matmul/output.cuh"

namespace kernlet::kernels::matmul_tiles {

// Barrier 0 is the block's, and each warpgroup has one after this.
constexpr int kMultipliersBarrier = 1;

// Through the copy engine, which reads a warpgroup's boxes while it goes on to the next tile.
template <class Arch, class T, Tile kTile, class Shared>
__device__ __forceinline__ void write_boxes(const Arguments& a, Shared& shared, const BlockPart& tile, int warp,
                                            const float (&sums)[kTile.tokens / 2], int& next_box) {
  const int lane = ptx::lane_index();
  const int group = warp / 4;
  const bool stores = threadIdx.x % kGroupThreads == 0;
  const auto bias_at = [&](int row) { return row < tile.rows ? a.product.bias_at(0, tile.first_row + row) : 0.0F; };
  const float biases[2] = {bias_at(warp * kSlabRows + lane / 4), bias_at(warp * kSlabRows + lane / 4 + 8)};
  const int piece = (warp % 4 * 2 + lane / 8 % 2) ^ (lane % 8);
  auto* boxes =
      reinterpret_cast<typename Shared::OutputBox*>(shared.rings.stages_and_outputs + sizeof(shared.rings.stages)) +
      group * Shared::kOutputBoxes;
#pragma unroll
  for (int first = 0; first < kTile.tokens; first += kOutputTokens) {
    auto& box = boxes[next_box];
    next_box = next_box + 1 == Shared::kOutputBoxes ? 0 : next_box + 1;
#pragma unroll
    for (int at = 0; at < kOutputTokens; at += 16) {
      const auto pair = [&](int i) {
        const float* two = &sums[(first + at) / 2 + 2 * i];
        return ptx::pack_pair<Arch, T>(two[0] + biases[i % 2], two[1] + biases[i % 2]);
      };
      ptx::store_matrices_transposed(&box[at + lane / 16 * 8 + lane % 8][piece * 8],
                                     {pair(0), pair(1), pair(2), pair(3)});
    }
    ptx::release_to_engine();
    if (stores) ptx::wait_for_stores<Shared::kOutputBoxes - 2>();  // The next box is then free.
    ptx::sync_threads<kGroupThreads>(kMultipliersBarrier + 1 + group);
    if (stores) {
      ptx::store_box(a.y, static_cast<int>(tile.first_token) + first,
                     static_cast<int>(tile.first_row) + group * kGroupRows, box);
    }
  }
}

// For a block's only tile. Every warp leaves its sums where the rings were. Then each block of a split adds up a share
// of the outputs, always in the same order.
template <class Arch, Tile kTile, class Shared>
__device__ __forceinline__ void add_up_and_write(const Arguments& a, Shared& shared, const BlockPart& tile, int warp,
                                                 const float (&sums)[kTile.tokens / 2]) {
  constexpr int kThreads = Shared::kWarps * kWarpSize;
  constexpr int kFours = kTile.rows / 4;
  const int lane = ptx::lane_index();
  ptx::sync_threads<kThreads>(kMultipliersBarrier);
  spread(shared.sums[warp * kSlabRows / kTile.rows], warp * kSlabRows % kTile.rows, sums);
  if (a.splits > 1) {
    ptx::sync_cluster();
  } else {
    ptx::sync_threads<kThreads>(kMultipliersBarrier);
  }

  const u32 first_block = a.shares_x ? ptx::rank_in_cluster() : 0;
  const int first = (threadIdx.x / kWarpSize * a.splits + ptx::rank_in_cluster() - first_block) * kWarpSize + lane;
#pragma unroll 1
  for (int four = first; four < tile.tokens * kFours; four += kThreads * a.splits) {
    float4 total = {};
#pragma unroll 2
    for (u32 block = first_block; block < first_block + a.splits; ++block) {
      const u32 from = ptx::address_in_block(&shared.sums[0][four / kFours][four % kFours * 4], block);
#pragma unroll
      for (int turn = 0; turn < kTile.depth; ++turn)
        total = total + ptx::load_in_block(from + turn * sizeof(shared.sums[0]));
    }
    finish_four<Arch>(a.product, tile, four / kFours, four % kFours * 4, total);
  }
}

}  // namespace kernlet::kernels::matmul_tiles
