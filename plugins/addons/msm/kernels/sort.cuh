// A counting sort of the digits by their buckets, in one pass or two. The order within a bucket is left to chance.
//
// A block counts its tile in shared memory, and so asks each global counter once, however skewed the scalars are. A
// tile's keys are close together: they are of one set, or a first pass has sorted them coarsely. The few that are
// beyond the block's counters go to the global ones.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/block_sum.cuh"

namespace kernlet::kernels {

template <int kThreads>
class SortTile {
 public:
  using Arguments = msm::SortArguments;
  static constexpr int kItems = Arguments::kItems;
  static constexpr u32 kBins = 1U << Arguments::kBinBits;

  struct Shared {
    u32 counts[kBins];
    u32 first_bin;
    u32 last_bin;
  };

  __device__ __forceinline__ SortTile(const Arguments& args, Shared& shared) : args_(args) {
    if (threadIdx.x == 0) shared.first_bin = ~0U, shared.last_bin = 0;
    for (u32 i = threadIdx.x; i < kBins; i += kThreads) shared.counts[i] = 0;
    const u32 count = args.keys != nullptr ? args.count : *args.pair_count;
    u32 least = msm::kNoKey;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      keys[i] = index(i) >= count ? msm::kNoKey : args.keys != nullptr ? args.keys[index(i)] : args.pairs[index(i)].key;
    }
    u32 most = 0;
#pragma unroll
    for (const u32 key : keys) {
      least = min(least, key);
      most = max(most, key + 1);
    }
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      least = min(least, __shfl_xor_sync(~0U, least, distance));
      most = max(most, __shfl_xor_sync(~0U, most, distance));
    }
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0 && most > 0) {
      atomicMin(&shared.first_bin, least >> args.shift);
      atomicMax(&shared.last_bin, (most - 1) >> args.shift);
    }
    __syncthreads();
    first_bin = shared.first_bin;
    bins = first_bin > shared.last_bin ? 0 : min(shared.last_bin - first_bin + 1, kBins);
  }

  [[nodiscard]] __device__ __forceinline__ u32 index(int item) const {
    return (blockIdx.x * kItems + item) * kThreads + threadIdx.x;
  }
  // Counted from the first.
  [[nodiscard]] __device__ __forceinline__ u32 bin_of(int item) const {
    return (keys[item] >> args_.shift) - first_bin;
  }

  [[nodiscard]] __device__ __forceinline__ u32 entry_of(int item, u32 sign) const {
    if (args_.keys == nullptr) return args_.pairs[index(item)].entry;
    const u32 window = index(item) / args_.terms;
    const u32 term = index(item) - window * args_.terms;
    u32 entry = term * args_.term_stride + sign;
    if (args_.copies > 1) entry += window % args_.copies * args_.copy_stride;
    if (args_.row_stride != 0) entry += window / (args_.copies * args_.sets) * args_.row_stride;
    return entry;
  }

  u32 keys[kItems];
  u32 first_bin;
  u32 bins;  // That shared memory counts.

 private:
  const Arguments& args_;
};

namespace count_bins {

using Arguments = msm::SortArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Tile = SortTile<kTile.threads()>;
  __shared__ typename Tile::Shared shared;
  const Tile tile(args, shared);
  u32* global = args.bins + tile.first_bin;
#pragma unroll
  for (int i = 0; i < Tile::kItems; ++i) {
    if (tile.keys[i] == msm::kNoKey) continue;
    if (const u32 bin = tile.bin_of(i); bin < Tile::kBins) {
      atomicAdd(&shared.counts[bin], 1U);
    } else {
      atomicAdd(&global[bin], 1U);
    }
  }
  __syncthreads();
  for (u32 bin = threadIdx.x; bin < tile.bins; bin += kTile.threads()) {
    if (shared.counts[bin] != 0) atomicAdd(&global[bin], shared.counts[bin]);
  }
}

}  // namespace count_bins

// The block sorts its tile in shared memory first, so that it writes each bin's share in one run.
namespace scatter_bins {

using Arguments = msm::SortArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  constexpr int kThreads = kTile.threads();
  using Tile = SortTile<kThreads>;
  constexpr int kOwnBins = Tile::kBins / kThreads;
  __shared__ typename Tile::Shared shared;
  __shared__ u32 staged[kThreads * Tile::kItems];
  __shared__ u32 staged_count;
  const Tile tile(args, shared);
  u32* global = args.bins + tile.first_bin;
  const auto write = [&](u32 place, u32 key, u32 entry) {
    if (args.sorted_pairs != nullptr) {
      args.sorted_pairs[place] = {key, entry};
    } else {
      args.entries[place] = entry;
    }
  };

  u32 places[Tile::kItems];
#pragma unroll
  for (int i = 0; i < Tile::kItems; ++i) {
    places[i] = msm::kNoKey;
    if (tile.keys[i] == msm::kNoKey) continue;
    if (const u32 bin = tile.bin_of(i); bin < Tile::kBins) {
      places[i] = atomicAdd(&shared.counts[bin], 1U);
    } else {
      write(atomicAdd(&global[bin], 1U), tile.keys[i], tile.entry_of(i, tile.keys[i] % 2));
    }
  }
  __syncthreads();

  // The counts become the bins' starts in the tile, and later how far each bin is from there to its global place.
  u32* own = shared.counts + threadIdx.x * kOwnBins;
  u32 moves[kOwnBins];
  u32 start = 0;
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) {
    moves[i] = own[i] != 0 ? atomicAdd(&global[threadIdx.x * kOwnBins + i], own[i]) : 0;
    start += own[i];
  }
  start = inclusive_sum<kTile.warps>(start);
  if (threadIdx.x == kThreads - 1) staged_count = start;
#pragma unroll
  for (int i = kOwnBins - 1; i >= 0; --i) own[i] = start -= own[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tile::kItems; ++i) {
    if (places[i] == msm::kNoKey) continue;
    places[i] += shared.counts[tile.bin_of(i)];
    staged[places[i]] = tile.keys[i];
    places[i] = 2 * places[i] + tile.keys[i] % 2;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) own[i] = moves[i] - own[i];
  u32 sorted_keys[Tile::kItems];
#pragma unroll
  for (int i = 0; i < Tile::kItems; ++i) sorted_keys[i] = staged[i * kThreads + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tile::kItems; ++i) {
    if (places[i] != msm::kNoKey) staged[places[i] / 2] = tile.entry_of(i, places[i] % 2);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tile::kItems; ++i) {
    const u32 at = i * kThreads + threadIdx.x;
    if (at < staged_count)
      write(at + shared.counts[(sorted_keys[i] >> args.shift) - tile.first_bin], sorted_keys[i], staged[at]);
  }
}

}  // namespace scatter_bins
}  // namespace kernlet::kernels
