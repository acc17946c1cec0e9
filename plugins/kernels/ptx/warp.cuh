// Exchanges between threads.
#pragma once

#include "plugins/kernels/tile.hpp"

namespace kernlet::ptx {

constexpr u32 kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x) % kernels::kWarpSize; }

// The shuffle shows the compiler that a warp agrees on it, so that branches on it do not diverge.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kernels::kWarpSize, 0);
}

// The largest value in each aligned group of `lanes` lanes, a power of two. More than a warp means the warp.
__device__ __forceinline__ u32 group_max(u32 value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kernels::kWarpSize; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kernels::kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T sum_through(T value) {
#pragma unroll
  for (int distance = 1; distance < kernels::kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// These three take one instruction where the architecture has it. The first two are for 32 bits, and no negative
// number.
template <class Arch, class T>
__device__ __forceinline__ T warp_total(T value) {
  if constexpr (Arch::kWarpReduce) {
    return __reduce_add_sync(kAllLanes, value);
  } else {
    return warp_sum(value);
  }
}

template <class Arch, class T>
__device__ __forceinline__ T warp_largest(T value) {
  if constexpr (Arch::kWarpReduce) {
    return __reduce_max_sync(kAllLanes, value);
  } else {
    return static_cast<T>(group_max(value, kernels::kWarpSize));
  }
}

template <class Arch, class T>
__device__ __forceinline__ T warp_any(T bits) {
  if constexpr (Arch::kWarpReduce && sizeof(T) == 4) {
    return __reduce_or_sync(kAllLanes, bits);
  } else {
#pragma unroll
    for (int distance = 1; distance < kernels::kWarpSize; distance *= 2)
      bits |= __shfl_xor_sync(kAllLanes, bits, distance);
    return bits;
  }
}

__device__ __forceinline__ u32 earlier_lanes() { return (1U << lane_index()) - 1; }
__device__ __forceinline__ int rank_among(u32 lanes) { return __popc(lanes & earlier_lanes()); }

template <class T>
__device__ __forceinline__ int bit_width(T bits) {
  return sizeof(T) == 8 ? 64 - __clzll(static_cast<i64>(bits)) : 32 - __clz(static_cast<int>(bits));
}

// By all of a block's kWarps warps. Gives `total` plus the values of the threads before this one, and adds all the
// values to `total`.
template <int kWarps, class T>
__device__ __forceinline__ T sum_before(T value, T& total) {
  __shared__ T of_warp[kWarps];
  const T through = sum_through(value);
  const int own = warp_index();
  __syncthreads();
  if (lane_index() == kernels::kWarpSize - 1) of_warp[own] = through;
  __syncthreads();
  T before = total + through - value;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    before += warp < own ? of_warp[warp] : 0;
    total += of_warp[warp];
  }
  return before;
}

}  // namespace kernlet::ptx
