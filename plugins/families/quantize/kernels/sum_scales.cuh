// Adds scales to the exact sums from which their mean is taken. The atomics are on integers, so order does not matter.
#pragma once

#include "core/formats/nested_scales.hpp"
#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::sum_scales {

using Arguments = ScaleArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(nested::kSumBins == kWarpSize, "lane b of each warp gathers bin b");
  __shared__ u64 warp_sums[kTile.warps][nested::kSumBins];
  const i64 first = static_cast<i64>(blockIdx.x) * kTile.threads() * kTile.items_per_thread + threadIdx.x;

  nested::SumTerm terms[kTile.items_per_thread];
  u32 bins_used = 0;
#pragma unroll
  for (int round = 0; round < kTile.items_per_thread; ++round) {
    const i64 index = first + round * kTile.threads();
    terms[round] = nested::sum_term(index < a.count ? a.scales[index] : 0.0F);
    bins_used |= 1U << terms[round].bin;
  }
  // Real scales fall in one or two bins, so the warp sums each used bin in turn.
  u64 own_bin = 0;
  for (u32 lanes; (lanes = __ballot_sync(ptx::kFullMask, bins_used != 0)) != 0;) {
    const int bin = __shfl_sync(ptx::kFullMask, __ffs(bins_used), __ffs(lanes) - 1) - 1;
    bins_used &= ~(1U << bin);
    u64 sum = 0;
#pragma unroll
    for (const nested::SumTerm& term : terms) sum += term.bin == bin ? term.amount : 0;
    sum = ptx::shfl_reduce_add(sum);
    if (ptx::lane_index() == bin) own_bin = sum;
  }
  warp_sums[ptx::warp_index()][ptx::lane_index()] = own_bin;
  __syncthreads();

  // Reduce over the block, and add to the grid's sums.
  if (threadIdx.x >= nested::kSumBins) return;
  u64 total = 0;
#pragma unroll
  for (const auto& sums : warp_sums) total += sums[threadIdx.x];
  if (total != 0) atomicAdd(&a.sums[threadIdx.x], total);
  if (first == 0) atomicAdd(&a.sums[nested::kSumBins], static_cast<u64>(a.count));
}

}  // namespace kernlet::kernels::sum_scales
