// A scan over the threads of a block.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

// The sum over the threads up to this one. Between two calls, the block must synchronize.
template <int kWarps>
__device__ __forceinline__ u32 inclusive_sum(u32 own) {
  __shared__ __align__(16) u32 of_warps[kWarps];  // So that a vector load reads nothing else.
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const u32 before = __shfl_up_sync(~0U, own, distance);
    if (lane >= distance) own += before;
  }
  if (lane == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = own;
  __syncthreads();
#pragma unroll
  for (u32 warp = 0; warp < kWarps - 1; ++warp) own += warp < threadIdx.x / kWarpSize ? of_warps[warp] : 0;
  return own;
}

}  // namespace kernlet::kernels
