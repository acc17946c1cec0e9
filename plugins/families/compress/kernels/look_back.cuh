// A single-pass prefix sum with decoupled look-back. It tells a block how many bytes the batches before its own
// take.
//
// Each batch of chunks has one status word. That holds 0, then the batch's own size (the aggregate), and at last
// the size of all batches up to and including it (the inclusive prefix). The flag and the value share the word, so
// no fence is needed. Blocks draw their batches from an atomic counter, so they wait only on blocks that have
// started.
#pragma once

#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

class DecoupledLookBack {
 public:
  __device__ __forceinline__ DecoupledLookBack(u64* states, i64 batch) : states_(states), batch_(batch) {}

  // One thread calls these.
  __device__ __forceinline__ void publish_aggregate(u64 bytes) const { states_[batch_] = bytes | kAggregate; }
  __device__ __forceinline__ void publish_inclusive_prefix(u64 bytes) const { states_[batch_] = bytes | kPrefix; }

  // A whole warp calls this. Each lane inspects one earlier batch in each window of 32.
  template <class Arch>
  [[nodiscard]] __device__ __forceinline__ u64 exclusive_prefix() const {
    u64 start = 0;
    for (i64 nearest = batch_ - 1;;) {
      u64 seen[kWindows];
#pragma unroll
      for (int window = 0; window < kWindows; ++window) {
        const i64 batch = nearest - window * kWarpSize - ptx::lane_index();
        seen[window] = batch < 0 ? +kPrefix : states_[batch];
      }
#pragma unroll
      for (const u64 word : seen) {
        const u32 prefixes = __ballot_sync(ptx::kFullMask, word >= kPrefix);
        const u32 needed = prefixes ^ (prefixes - 1);  // The lanes up to the nearest prefix, or all of them.

        // Spin while a batch that is needed has published nothing.
        if ((__ballot_sync(ptx::kFullMask, word == 0) & needed) != 0) break;
        const bool adds_aggregate = word < kPrefix && (needed >> ptx::lane_index() & 1) != 0;
        start += ptx::redux_add<Arch>(adds_aggregate ? static_cast<int>(word - kAggregate) : 0);
        if (prefixes != 0) return start + __shfl_sync(ptx::kFullMask, word - kPrefix, __ffs(prefixes) - 1);
        nearest -= kWarpSize;
      }
    }
  }

 private:
  static constexpr u64 kAggregate = u64{1} << 62;
  static constexpr u64 kPrefix = u64{1} << 63;
  static constexpr int kWindows = 4;  // Windows in flight: an H100 starts about a hundred batches during one load.

  volatile u64* states_;
  i64 batch_;
};

}  // namespace kernlet::kernels
