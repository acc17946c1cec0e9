// Quantizes the scales themselves to 8 bits (double quantization), a warp for each group of 256. The first block also
// writes the table and the offset.
#pragma once

#include "core/formats/nested_scales.hpp"
#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::nest_scales {

using Arguments = ScaleArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() == nested::kTableSize, "a thread for each entry of the table");
  static_assert(kTile.items_per_thread * kWarpSize == nested::kGroupSize, "a warp for each group");
  __shared__ float table[nested::kTableSize];
  __shared__ float offset;
  const i64 group = static_cast<i64>(blockIdx.x) * kTile.warps + ptx::warp_index();
  const i64 first = group * nested::kGroupSize + ptx::lane_index();

  // Load the scales, while the block builds the table and the mean.
  float scales[kTile.items_per_thread];
#pragma unroll
  for (int round = 0; round < kTile.items_per_thread; ++round) {
    scales[round] = first + round * kWarpSize < a.count ? a.scales[first + round * kWarpSize] : 0.0F;
  }
  table[threadIdx.x] = Map8::dynamic_level(static_cast<int>(threadIdx.x));
  if (threadIdx.x == 0) offset = nested::mean(a.sums);
  __syncthreads();
  if (blockIdx.x == 0) {
    a.q.part<float>(kScaleTable)[threadIdx.x] = table[threadIdx.x];
    if (threadIdx.x == 0) *a.q.part<float>(kScaleOffset) = offset;
  }

  // Find the group's scale, and encode.
  u32 largest = 0;
#pragma unroll
  for (int round = 0; round < kTile.items_per_thread; ++round) {
    if (first + round * kWarpSize < a.count)
      largest = max(largest, magnitude_bits(rounded_sum(scales[round], -offset)));
  }
  const float group_scale = scale_of_block(ptx::shfl_reduce_max(largest, kWarpSize));
  if (ptx::lane_index() == 0 && first < a.count) a.q.part<float>(kScaleScales)[group] = group_scale;
#pragma unroll
  for (int round = 0; round < kTile.items_per_thread; ++round) {
    const u8 code = nested::encode(table, scales[round], group_scale, offset);
    if (first + round * kWarpSize < a.count) a.q.part<u8>(kScales)[first + round * kWarpSize] = code;
  }
}

}  // namespace kernlet::kernels::nest_scales
