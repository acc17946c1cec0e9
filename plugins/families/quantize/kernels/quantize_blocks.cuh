// Quantizes to a GGUF type of 32 values, a block for each thread. Blocks have awkward sizes, so a warp stages its
// 32 in shared memory and stores them coalesced.
#pragma once

#include "plugins/families/quantize/kernels/input.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::quantize_blocks {

using Arguments = QuantizeArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kBytes = Format::kBlockBytes;
  constexpr int kChunks = kWarpSize * kBytes / sizeof(uint4);
  __shared__ uint4 staged[kTile.warps][kChunks];
  const int lane = ptx::lane_index();
  uint4* own = staged[ptx::warp_index()];
  const i64 block = static_cast<i64>(blockIdx.x) * kTile.threads() + threadIdx.x;

  // Encode into shared memory.
  if (block < a.blocks) {
    RunValues values;
    load_values(a.x, a.x_dtype, block * kRunLength, kRunLength, values);
    const bool faulty = Extremes::of(values).exceed(Format::limit(a.q));
    Format::encode_block(values, faulty, reinterpret_cast<u8*>(own) + lane * kBytes);
    if (faulty) report_value(a, 0, block * kRunLength, kRunLength, Format::limit(a.q));
  }
  __syncwarp();

  // Store 16 bytes at a time, or two at the tensor's end or where it is not aligned.
  const i64 blocks_left = a.blocks - (block - lane);
  u8* to = a.q.part<u8>(kCodes) + (block - lane) * kBytes;
  if (blocks_left >= kWarpSize && reinterpret_cast<u64>(to) % sizeof(uint4) == 0) {
#pragma unroll
    for (int first = 0; first < kChunks; first += kWarpSize) {
      if (first + lane < kChunks) reinterpret_cast<uint4*>(to)[first + lane] = own[first + lane];
    }
    return;
  }
#pragma unroll 1
  for (int i = lane; i < lesser<i64>(blocks_left, kWarpSize) * (kBytes / 2); i += kWarpSize) {
    reinterpret_cast<u16*>(to)[i] = reinterpret_cast<const u16*>(own)[i];
  }
}

}  // namespace kernlet::kernels::quantize_blocks
