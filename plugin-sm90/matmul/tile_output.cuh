// Writes a warpgroup's sums. They are rows by tokens and y is tokens by rows, so they turn in shared memory.
#pragma once

#include "plugin-sm90/ptx/barrier.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <class Arch, class T, Tile kTile>
class TileOutput {
  static constexpr int kTokens = output_tokens(kTile);
  static constexpr int kThreads = 4 * kWarpSize;
  using Sums = float[kTile.tokens / 2];
  using Shared = typename TilesShared<kTile>::Output;

 public:
  __device__ __forceinline__ TileOutput(const TilesArguments& a, Shared& shared, int group)
      : a_(a), shared_(shared), group_(group) {}

  __device__ __forceinline__ void write(const Sums& sums, int token, int row) {
    if (a_.maps_y) {
      write_boxes(sums, token, row);
    } else {
      write_values(sums, token, row);
    }
  }

  __device__ __forceinline__ void finish() const {
    if (thread() == 0) ptx::wait_for_stores<0>();
  }

 private:
  static __device__ __forceinline__ int thread() { return threadIdx.x % kThreads; }
  // The first of the lane's two. The other is 8 below.
  static __device__ __forceinline__ int own_row() { return thread() / kWarpSize * 16 + ptx::lane_index() / 4; }

  [[nodiscard]] __device__ __forceinline__ float bias_at(int row) const {
    const MatmulArguments& product = a_.product;
    return product.bias != nullptr && row < product.rows ? load_float(product.bias, product.bias_dtype, row) : 0.0F;
  }

  // One box is filled while the copy engine reads the other.
  __device__ __forceinline__ void write_boxes(const Sums& sums, int token, int row) {
    const int lane = ptx::lane_index();
    const float biases[2] = {bias_at(row + own_row()), bias_at(row + own_row() + 8)};
    const int piece = (thread() / kWarpSize * 2 + lane / 8 % 2) ^ (lane % 8);
#pragma unroll
    for (int first = 0; first < kTile.tokens; first += kTokens) {
      auto& box = shared_.boxes[boxes_written_++ % 2];
      if (thread() == 0) ptx::wait_for_stores<1>();
      ptx::sync_warpgroup(group_);
#pragma unroll
      for (int at = 0; at < kTokens; at += 16) {
        const auto pair = [&](int i) {
          const float* two = &sums[(first + at) / 2 + 2 * i];
          return ptx::pack_pair<Arch, T>(two[0] + biases[i % 2], two[1] + biases[i % 2]);
        };
        ptx::store_matrices_transposed(&box[at + lane / 16 * 8 + lane % 8][piece * 8],
                                       {pair(0), pair(1), pair(2), pair(3)});
      }
      ptx::release_to_engine();
      ptx::sync_warpgroup(group_);
      if (thread() == 0) ptx::store_box(a_.y, token + first, row, box);
    }
  }

  // For any type and alignment. The rows of each two tokens are moved apart, so that a warp's sums fall in all banks.
  __device__ __forceinline__ void write_values(const Sums& sums, int token, int row) const {
    const auto sum_at = [&](int at, int own) -> float& { return shared_.sums[at][own ^ (at / 2 % 4 * 8)]; };
#pragma unroll
    for (int first = 0; first < kTile.tokens; first += kTokens) {
      ptx::sync_warpgroup(group_);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sum_at(i / 4 * 8 + ptx::lane_index() % 4 * 2 + i % 2, own_row() + i / 2 % 2 * 8) = sums[first / 2 + i];
      }
      ptx::sync_warpgroup(group_);
      const int own = thread() % kGroupRows;
#pragma unroll 1
      for (int at = thread() / kGroupRows; at < kTokens; at += kThreads / kGroupRows) {
        if (token + first + at < a_.product.tokens && row + own < a_.product.rows)
          a_.product.finish(token + first + at, row + own, sum_at(at, own));
      }
    }
  }

  const TilesArguments& a_;
  Shared& shared_;
  int group_;
  u32 boxes_written_ = 0;
};

}  // namespace kernlet::kernels
