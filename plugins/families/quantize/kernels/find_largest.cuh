// Reduces x to its largest magnitude (absmax), as bits. The atomics are on integers, so their order does not matter.
#pragma once

#include "plugins/families/quantize/kernels/input.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::find_largest {

using Arguments = ReduceArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  // Blocks start from the end, so that L2 still holds the start when the encoder reads it.
  const i64 first = (static_cast<i64>(gridDim.x - 1 - blockIdx.x) * kTile.threads() + threadIdx.x) * kRunLength;
  RunValues values;
  load_values(a.x, a.x_dtype, first, static_cast<int>(greater<i64>(lesser<i64>(a.count - first, kRunLength), 0)),
              values);
  __shared__ u32 of_warp[kTile.warps];
  const u32 own = ptx::shfl_reduce_max(Extremes::of(values).largest(), kWarpSize);
  if (ptx::lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const u32 largest = ptx::shfl_reduce_max(of_warp[threadIdx.x % kTile.warps], kTile.warps);
  if (threadIdx.x == 0) atomicMax(static_cast<u32*>(a.result), largest);
}

}  // namespace kernlet::kernels::find_largest
