// Tells a block how many bytes the batches before its own take, in the same pass that encodes them.
//
// Each batch of chunks has one word, which holds nothing, then its own size, and at last the size of all batches up to
// it. What a word means is in the word, so no fence is needed. Blocks draw their batches in order, so they wait only on
// blocks that have started.
#pragma once

#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

class LookBack {
 public:
  __device__ __forceinline__ LookBack(u64* words, i64 batch) : words_(words), batch_(batch) {}

  // By one thread.
  __device__ __forceinline__ void publish_own(u64 bytes) const { words_[batch_] = bytes | kOwn; }
  __device__ __forceinline__ void publish_end(u64 bytes) const { words_[batch_] = bytes | kEnd; }

  // By a whole warp.
  template <class Arch>
  [[nodiscard]] __device__ __forceinline__ u64 find_start() const {
    u64 start = 0;
    for (i64 nearest = batch_ - 1;;) {
      u64 seen[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const i64 batch = nearest - round * kWarpSize - ptx::lane_index();
        seen[round] = batch < 0 ? +kEnd : words_[batch];
      }
#pragma unroll
      for (const u64 word : seen) {
        const u32 ends = __ballot_sync(ptx::kFullMask, word >= kEnd);
        const u32 needed = ends ^ (ends - 1);  // Up to the first end, or all.
        if ((__ballot_sync(ptx::kFullMask, word == 0) & needed) != 0) break;
        const bool adds_own = word < kEnd && (needed >> ptx::lane_index() & 1) != 0;
        start += ptx::redux_add<Arch>(adds_own ? static_cast<int>(word - kOwn) : 0);
        if (ends != 0) return start + __shfl_sync(ptx::kFullMask, word - kEnd, __ffs(ends) - 1);
        nearest -= kWarpSize;
      }
    }
  }

 private:
  static constexpr u64 kOwn = u64{1} << 62;
  static constexpr u64 kEnd = u64{1} << 63;
  static constexpr int kRounds = 4;  // An H100 starts about a hundred batches in the time of one look.

  volatile u64* words_;
  i64 batch_;
};

}  // namespace kernlet::kernels
