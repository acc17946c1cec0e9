// An exclusive scan of counters in place. They are padded to a multiple of a thread's items. One tile needs no sums.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/block_sum.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ u32 padded(const msm::ScanArguments& args, u32 count) {
  return (count + (1U << args.rounds) - 1) >> args.rounds << args.rounds;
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
      sum += padded(args, quads[i].x) + padded(args, quads[i].y) + padded(args, quads[i].z) + padded(args, quads[i].w);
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
  const auto place = [&](u32 count) {
    const u32 first = start + padded(args, count) - count;
#pragma unroll 1
    for (; start < first; ++start) args.entries[start] = msm::kNoKey;
    start += count;
    return first;
  };
#pragma unroll
  for (int i = 0; i < ScanItems::kQuads; ++i)
    items.place[i] = {place(items.quads[i].x), place(items.quads[i].y), place(items.quads[i].z),
                      place(items.quads[i].w)};
}

}  // namespace scan_tiles
}  // namespace kernlet::kernels
