// Shuffles, reductions and prefix sums over a warp or a block.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::ptx {

constexpr u32 kFullMask = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kernels::kWarpSize); }

// The shuffle shows the compiler that the index is warp-uniform, so that branches on it do not diverge.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kFullMask, static_cast<int>(threadIdx.x / kernels::kWarpSize), 0);
}

// A named barrier for kThreads threads of the block. `barrier` is from 1 to 15, since __syncthreads uses 0.
template <int kThreads>
__device__ __forceinline__ void bar_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// The largest value in each aligned group of `lanes` lanes, a power of two. More than a warp means the warp.
__device__ __forceinline__ u32 shfl_reduce_max(u32 value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kernels::kWarpSize; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T shfl_reduce_add(T value) {
#pragma unroll
  for (int distance = kernels::kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kFullMask, value, distance);
  }
  return value;
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kernels::kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kFullMask, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The reductions below are one redux.sync from Ampere on, and shuffles before. redux_add and redux_max take 32-bit
// integers that are not negative.
template <class Arch, class T>
__device__ __forceinline__ T redux_add(T value) {
  if constexpr (Arch::kWarpReduce) {
    return __reduce_add_sync(kFullMask, value);
  } else {
    return shfl_reduce_add(value);
  }
}

template <class Arch, class T>
__device__ __forceinline__ T redux_max(T value) {
  if constexpr (Arch::kWarpReduce) {
    return __reduce_max_sync(kFullMask, value);
  } else {
    return static_cast<T>(shfl_reduce_max(value, kernels::kWarpSize));
  }
}

template <class Arch, class T>
__device__ __forceinline__ T redux_or(T bits) {
  if constexpr (Arch::kWarpReduce && sizeof(T) == 4) {
    return __reduce_or_sync(kFullMask, bits);
  } else {
#pragma unroll
    for (int distance = 1; distance < kernels::kWarpSize; distance *= 2)
      bits |= __shfl_xor_sync(kFullMask, bits, distance);
    return bits;
  }
}

__device__ __forceinline__ u32 lanemask_lt() { return (1U << lane_index()) - 1; }

// How many of the lanes in the mask come before this one.
__device__ __forceinline__ int rank_among(u32 lanes) { return __popc(lanes & lanemask_lt()); }

template <class T>
__device__ __forceinline__ int bit_width(T bits) {
  return sizeof(T) == 8 ? 64 - __clzll(static_cast<i64>(bits)) : 32 - __clz(static_cast<int>(bits));
}

// Returns `total` plus the values of the threads before this one, and adds the whole block's values to `total`. All
// kWarps warps of the block must call it.
template <int kWarps, class T>
__device__ __forceinline__ T block_exclusive_sum(T value, T& total) {
  __shared__ T warp_sums[kWarps];
  const T inclusive = warp_inclusive_sum(value);
  const int own = warp_index();
  __syncthreads();
  if (lane_index() == kernels::kWarpSize - 1) warp_sums[own] = inclusive;
  __syncthreads();
  T before = total + inclusive - value;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    before += warp < own ? warp_sums[warp] : 0;
    total += warp_sums[warp];
  }
  return before;
}

}  // namespace kernlet::ptx
