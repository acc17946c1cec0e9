// The table that turns a byte of a 4-bit table format into its two levels. Every bank has a copy of each entry, so
// lookups have no bank conflicts.
//
// 16 bits do not hold NF4's levels. Rounded once for all, each would be off the same way all along K, and with inputs
// of one sign that bias outgrows the sum. So the copies are rounded differently, and average to the level. A lane moves
// on to another copy as it goes along K.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// A thread fills four neighbouring copies, the same ones of each entry.
__device__ __forceinline__ int first_filled_copy() { return threadIdx.x % 8 * 4; }

// The block's first `threads` threads, which are whole warps, fill the table. pack(i, first, second) makes the entry
// for the thread's i-th copy from two levels. Each of the 256 entries is eight vectors of four copies.
template <class Format, class Pack>
__device__ __forceinline__ void fill_pair_table(const Weights& w, PairTable& table, int threads, const Pack& pack) {
  const float level = Format::level(w, threadIdx.x % 16);
#pragma unroll 4
  for (int vector = threadIdx.x; vector < 256 * 8; vector += threads) {
    const float low = __shfl_sync(ptx::kFullMask, level, vector / 8 % 16);
    const float high = __shfl_sync(ptx::kFullMask, level, vector / 128);
    const auto pair = [&](int i) { return Format::slot_of(0) == 0 ? pack(i, low, high) : pack(i, high, low); };
    reinterpret_cast<uint4*>(table)[vector] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// The lane's copy for a step along K. A row's four lanes visit every copy in eight steps.
__device__ __forceinline__ u32 copy_for(int step) { return (threadIdx.x + 4 * step) % kWarpSize; }

// One dp4a picks a byte of `codes`, multiplies it by an entry's 128 bytes, and adds the shared address of the
// lane's copy of entry 0.
__device__ __forceinline__ u32 look_up_pair(u32 address, u32 codes, int byte) {
  return *static_cast<const u32*>(__cvta_shared_to_generic(__dp4a(codes, 128U << (8 * byte), address)));
}

}  // namespace kernlet::kernels
