// The table that turns a byte of NF4, FP4 or MXFP4 into its two levels. It has a copy of each entry in every bank.
//
// 16 bits do not hold NF4's levels. Rounded to nearest, each would be off the same way all along K, and with inputs of
// one sign that bias outgrows the sum. So the 64 halves of an entry's copies are dithered, and average to the level. A
// lane moves on to another copy as it goes along K, which costs the main loop nothing.
#pragma once

#include "plugins/kernels/matmul/decoders/layout.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// By the block's first `threads` threads, which are whole warps.
template <class Arch, class Format, class T>
__device__ __forceinline__ void fill_pair_table(const Weights& w, PairTable& table, int threads) {
  // 27/64 is near the golden ratio, so any eight neighbouring halves, and any eight that are eight apart, spread
  // evenly.
  const auto dither = [](int copy, int half) {
    return kIsSame<Format, Table4> ? (threadIdx.x % 8 * 8 + 2 * copy + half) * (27U << 26) + (1U << 25) : 0;
  };
  const float level = Format::level(w, threadIdx.x % 16);
#pragma unroll 4
  for (int four = threadIdx.x; four < 256 * 8; four += threads) {  // Four of an entry's 32 copies.
    const float low = __shfl_sync(ptx::kAllLanes, level, four / 8 % 16);
    const float high = __shfl_sync(ptx::kAllLanes, level, four / 128);
    const auto pair = [&](int copy) {
      constexpr bool kLowIsFirst = Format::slot_of(0) == 0;
      return ptx::pack_dithered<Arch, T>(kLowIsFirst ? low : high, dither(copy, 0), kLowIsFirst ? high : low,
                                         dither(copy, 1));
    };
    reinterpret_cast<uint4*>(table)[four] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// The shared address of the lane's copy of entry 0, for a step along K. A row's lanes visit every copy in eight steps.
__device__ __forceinline__ u32 own_copy(const PairTable& table, int step) {
  return ptx::shared_address(&table[0][(threadIdx.x + 4 * step) % kWarpSize]);
}

// One dot product picks a byte of `codes`, multiplies it by an entry's 128 bytes, and adds the copy's address.
__device__ __forceinline__ u32 look_up_pair(u32 copy, u32 codes, int byte) {
  return *static_cast<const u32*>(__cvta_shared_to_generic(__dp4a(codes, 128U << (8 * byte), copy)));
}

}  // namespace kernlet::kernels
