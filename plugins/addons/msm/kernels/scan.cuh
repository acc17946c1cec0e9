// An exclusive scan of counters in place. They are padded to a multiple of a thread's items. One tile needs no sums.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"

namespace kernlet::kernels {

// The sum over the threads up to this one. Between two calls, the block must synchronize.
template <int kWarps>
__device__ __forceinline__ u32 inclusive_sum(u32 own) {
  __shared__ u32 of_warps[kWarps];
  const int lane = threadIdx.x % kWarpSize;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const u32 before = __shfl_up_sync(~0U, own, distance);
    if (lane >= distance) own += before;
  }
  if (lane == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  for (u32 warp = 0; warp < threadIdx.x / kWarpSize; ++warp) own += of_warps[warp];
  return own;
}

// A thread's neighbouring counters.
struct ScanItems {
  static constexpr int kQuads = msm::ScanArguments::kItems / 4;

  __device__ __forceinline__ explicit ScanItems(const msm::ScanArguments& args)
      : place(reinterpret_cast<uint4*>(args.bins) + grid_thread() * kQuads),
        exists(grid_thread() * msm::ScanArguments::kItems < args.count) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      quads[i] = exists ? place[i] : uint4{};
      sum += quads[i].x + quads[i].y + quads[i].z + quads[i].w;
    }
  }

  uint4* place;
  bool exists;
  uint4 quads[kQuads];
  u32 sum = 0;
};

namespace sum_tiles {

using Arguments = msm::ScanArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const u32 sum = inclusive_sum<kTile.warps>(ScanItems(args).sum);
  if (threadIdx.x == kTile.threads() - 1) args.tile_sums[blockIdx.x] = sum;
}

}  // namespace sum_tiles

namespace scan_tiles {

using Arguments = msm::ScanArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  __shared__ u32 before_tile;
  const ScanItems items(args);
  u32 earlier = 0;
  for (u32 tile = threadIdx.x; tile < blockIdx.x; tile += kTile.threads()) earlier += args.tile_sums[tile];
  earlier = inclusive_sum<kTile.warps>(earlier);
  if (threadIdx.x == kTile.threads() - 1) before_tile = earlier;
  __syncthreads();
  u32 start = before_tile + inclusive_sum<kTile.warps>(items.sum) - items.sum;
  if (!items.exists) return;
#pragma unroll
  for (int i = 0; i < ScanItems::kQuads; ++i) {
    const uint4 own = items.quads[i];
    items.place[i] = {start, start + own.x, start + own.x + own.y, start + own.x + own.y + own.z};
    start += own.x + own.y + own.z + own.w;
  }
}

}  // namespace scan_tiles
}  // namespace kernlet::kernels
