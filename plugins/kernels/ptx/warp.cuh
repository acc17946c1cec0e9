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

// By all of a block's kWarps warps. Gives `total` plus the values of the threads before this one, and adds all the
// values to `total`.
template <int kWarps, class T>
__device__ __forceinline__ T sum_before(T value, T& total) {
  __shared__ T of_warp[kWarps];
  T through = value;
#pragma unroll
  for (int distance = 1; distance < kernels::kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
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
