// Writes the tiled matmul's sums. Most are rows by tokens and y is tokens by rows, so they turn in shared memory.
#pragma once

#include "plugin-sm90/matmul/schedule.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugins/families/matmul/kernels/output.cuh"

namespace kernlet::kernels::matmul_tiles {

// Barrier 0 is the block's, and each team that fills boxes has one after this.
constexpr int kMultipliersBarrier = 1;
constexpr int kPairThreads = 2 * kWarpSize;

// Warp w's sums where tokens are on the 64-row side: those of tokens 16w to 16w + 15 in each 128.
template <MatmulTile kTile>
struct SumsByToken {
  // Choosing among the overloads below instantiates this for any tile, and NVRTC refuses an empty array.
  float of[greater(kTile.tokens / kTile.rows, 1)][kTile.rows / 2];
};

template <int kCount>
__device__ __forceinline__ void clear_sums(float (&sums)[kCount]) {
  ptx::zero_accumulators(sums);
}
template <MatmulTile kTile>
__device__ __forceinline__ void clear_sums(SumsByToken<kTile>& sums) {
#pragma unroll
  for (int part = 0; part < kTile.tokens / kTile.rows; ++part) ptx::zero_accumulators(sums.of[part]);
}

// The kCount boxes that a team of kThreads fills in turns.
template <class Shared, int kThreads, int kCount>
struct OutputBoxes {
  static_assert(kCount >= 2, "one is filled while the engine reads another");
  Shared& shared;
  int team;
  int& next;

  [[nodiscard]] __device__ __forceinline__ typename Shared::OutputBox& box() const {
    u8* first = shared.rings.stages_and_outputs + sizeof(shared.rings.stages);
    return reinterpret_cast<typename Shared::OutputBox*>(first)[team * kCount + next];
  }

  __device__ __forceinline__ void send(const Arguments& a, i64 token, i64 row) const {
    const bool stores = threadIdx.x % kThreads == 0;
    ptx::fence_proxy_async();
    if (stores) ptx::tma_store_wait<kCount - 2>();  // The next box is then free.
    ptx::bar_sync<kThreads>(kMultipliersBarrier + 1 + team);
    if (stores) ptx::tma_store(a.y, static_cast<int>(token), static_cast<int>(row), box());
    next = next + 1 == kCount ? 0 : next + 1;
  }
};

// Through the copy engine, which reads a warpgroup's boxes while it goes on to the next tile.
template <class Arch, class T, MatmulTile kTile, class Shared>
__device__ __forceinline__ void write_boxes(const Arguments& a, Shared& shared, const BlockPart& tile, int warp,
                                            const float (&sums)[kTile.tokens / 2], int& next_box) {
  const int lane = ptx::lane_index();
  const OutputBoxes<Shared, kWarpgroupThreads, Shared::kOutputBoxes> boxes{shared, warp / 4, next_box};
  const auto bias_at = [&](int row) { return row < tile.rows ? a.product.bias_at(0, tile.first_row + row) : 0.0F; };
  const float biases[2] = {bias_at(warp * kMmaRows + lane / 4), bias_at(warp * kMmaRows + lane / 4 + 8)};
  const int piece = (warp % 4 * 2 + lane / 8 % 2) ^ (lane % 8);
#pragma unroll
  for (int first = 0; first < kTile.tokens; first += kOutputTokens) {
    auto& box = boxes.box();
#pragma unroll
    for (int at = 0; at < kOutputTokens; at += 16) {
      const auto pair = [&](int i) {
        const float* two = &sums[(first + at) / 2 + 2 * i];
        return ptx::cvt_rn_x2<Arch, T>(two[0] + biases[i % 2], two[1] + biases[i % 2]);
      };
      ptx::stmatrix_x4_trans(&box[at + lane / 16 * 8 + lane % 8][piece * 8], {pair(0), pair(1), pair(2), pair(3)});
    }
    boxes.send(a, tile.first_token + first, tile.first_row + warp / 4 * kWgmmaRows);
  }
}

// The same, where two warps have the tokens of a box.
template <class Arch, class T, MatmulTile kTile, class Shared>
__device__ __forceinline__ void write_boxes(const Arguments& a, Shared& shared, const BlockPart& tile, int warp,
                                            SumsByToken<kTile>& sums, int& next_box) {
  constexpr int kParts = kTile.tokens / kTile.rows;
  const int lane = ptx::lane_index();
  const OutputBoxes<Shared, kPairThreads, Shared::kOutputBoxes / 2> boxes{shared, warp / 2, next_box};
  if (a.product.bias != nullptr) {
#pragma unroll
    for (int first = 0; first < kTile.rows; first += kWarpSize) {
      const float own = first + lane < tile.rows ? a.product.bias_at(0, tile.first_row + first + lane) : 0.0F;
#pragma unroll
      for (int i = 0; i < kWarpSize / 2; ++i) {
        const float bias = __shfl_sync(ptx::kFullMask, own, i / 4 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
        for (int part = 0; part < kParts; ++part) sums.of[part][first / 2 + i] += bias;
      }
    }
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int first = 0; first < kTile.rows; first += kWgmmaRows) {
      auto& of_token = boxes.box()[warp % 2 * kMmaRows + lane % 16];
#pragma unroll
      for (int at = 0; at < kWgmmaRows; at += 16) {
        const float* eight = &sums.of[part][(first + at) / 2];
        const auto pair = [&](int i) { return ptx::cvt_rn_x2<Arch, T>(eight[2 * i], eight[2 * i + 1]); };
        ptx::stmatrix_x4(&of_token[((at / 8 + lane / 16) ^ (lane % 8)) * 8], {pair(0), pair(1), pair(2), pair(3)});
      }
      boxes.send(a, tile.first_token + part * kTile.rows + warp / 2 * kOutputTokens, tile.first_row + first);
    }
  }
}

template <MatmulTile kTile, class Shared>
__device__ __forceinline__ void leave_sums(Shared& shared, int warp, const float (&sums)[kTile.tokens / 2]) {
  spread(shared.sums[warp * kMmaRows / kTile.rows], warp * kMmaRows % kTile.rows, sums);
}

template <MatmulTile kTile, class Shared>
__device__ __forceinline__ void leave_sums(Shared& shared, int warp, const SumsByToken<kTile>& sums) {
  const int lane = ptx::lane_index();
#pragma unroll
  for (int part = 0; part < kTile.tokens / kTile.rows; ++part) {
#pragma unroll
    for (int i = 0; i < kTile.rows / 2; i += 2) {
      float* of_token = shared.sums[0][part * kTile.rows + warp * kMmaRows + i / 2 % 2 * 8 + lane / 4];
      *reinterpret_cast<float2*>(of_token + i / 4 * 8 + lane % 4 * 2) = {sums.of[part][i], sums.of[part][i + 1]};
    }
  }
}

// For a block's only tile. Every warp leaves its sums where the rings were. Then each block of a split adds up a share
// of the outputs, always in the same order.
template <class Arch, MatmulTile kTile, class Shared, class Sums>
__device__ __forceinline__ void add_up_and_write(const Arguments& a, Shared& shared, const BlockPart& tile, int warp,
                                                 const Sums& sums) {
  constexpr int kThreads = Shared::kWarps * kWarpSize;
  constexpr int kFours = kTile.rows / 4;
  const int lane = ptx::lane_index();
  ptx::bar_sync<kThreads>(kMultipliersBarrier);
  leave_sums<kTile>(shared, warp, sums);
  if (a.split_k > 1) {
    ptx::cluster_sync();
  } else {
    ptx::bar_sync<kThreads>(kMultipliersBarrier);
  }

  const u32 first_block = a.multicast_x ? ptx::cluster_ctarank() : 0;
  const int first = (threadIdx.x / kWarpSize * a.split_k + ptx::cluster_ctarank() - first_block) * kWarpSize + lane;
#pragma unroll 1
  for (int four = first; four < tile.tokens * kFours; four += kThreads * a.split_k) {
    float4 total = {};
#pragma unroll 2
    for (u32 block = first_block; block < first_block + a.split_k; ++block) {
      const u32 from = ptx::mapa(&shared.sums[0][four / kFours][four % kFours * 4], block);
#pragma unroll
      for (int turn = 0; turn < kTile.depth; ++turn)
        total = total + ptx::ld_shared_cluster_v4(from + turn * sizeof(shared.sums[0]));
    }
    finish_four<Arch>(a.product, tile, four / kFours, four % kFours * 4, total);
  }
}

}  // namespace kernlet::kernels::matmul_tiles
