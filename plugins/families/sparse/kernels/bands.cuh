// Assigns bands to warps, and prefetches a band's indices. A band is the rows that share their entries.
#pragma once

#include "plugins/families/sparse/kernels/epilogue.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// A block's warps take neighbouring bands and the same part of each, so that they find each other's rows of b in the L1
// cache. The band may be past the last.
struct WarpTask {
  u32 batch;
  u32 part;
  i64 band;

  __device__ __forceinline__ WarpTask(const sparse::Pattern& pattern, i64 parts, int warps, int way_shift = 0) {
    const u32 thread = threadIdx.x;
    __builtin_assume(thread < 1024);  // The compiler then knows that lane offsets are not negative.
    const auto groups = static_cast<u32>(divide_up<i64>(pattern.bands() << way_shift, warps));
    const u32 pass = blockIdx.x / groups;
    batch = pass / static_cast<u32>(parts);
    part = pass - batch * static_cast<u32>(parts);
    band = (i64{blockIdx.x - pass * groups} * warps + ptx::warp_index()) >> way_shift;
  }

  // Does the PDL wait, or returns false if there is no such band. The branch keeps the constructor's divisions ahead of
  // the wait, where they cost no time.
  template <class Arch>
  [[nodiscard]] __device__ __forceinline__ bool begin(const sparse::Pattern& pattern) const {
    if (band >= pattern.bands()) return false;
    ptx::griddep_wait<Arch>();
    return true;
  }
};

// An entry's column index, in flight. Nothing uses its words until `column` is called, so the load does not stall the
// warp.
struct PrefetchedIndex {
  u32 low;
  u32 high;

  static __device__ __forceinline__ const u32* words_of(const sparse::Pattern& pattern, i64 entry) {
    return static_cast<const u32*>(pattern.indices) + (pattern.wide_indices ? 2 * entry : entry);
  }
  static __device__ __forceinline__ PrefetchedIndex load(const sparse::Pattern& pattern, const u32* words,
                                                         bool exists) {
    return {ptx::ld_global_or_zero(words, exists), ptx::ld_global_or_zero(words + 1, exists && pattern.wide_indices)};
  }

  // The column is negative if this piece does not hold it. The matrix has fewer than 2^31 columns.
  __device__ __forceinline__ int column(const sparse::Pattern& pattern, i64 entry, bool exists,
                                        sparse::Fault& fault) const {
    if (!exists) return -1;
    return static_cast<int>(pattern.checked_column(entry, static_cast<i64>(u64{high} << 32 | low), fault));
  }
};

// Walks a span kCount entries at a time, with the next indices in flight. `visit` gets the first entry, and in lane i
// the column of the i-th, or -1.
template <int kCount, class Visit>
__device__ __forceinline__ void for_each_entry_group(const sparse::Pattern& pattern, const sparse::Span& span,
                                                     sparse::Fault& fault, const Visit& visit) {
  const int lane = ptx::lane_index();
  const auto exists = [&](i64 first) { return lane < kCount && first + lane < span.end; };
  const auto load = [&](i64 first) {
    return PrefetchedIndex::load(pattern, PrefetchedIndex::words_of(pattern, first + lane), exists(first));
  };
  PrefetchedIndex index = load(span.begin);
#pragma unroll 1
  for (i64 first = span.begin; first < span.end; first += kCount) {
    const int column = index.column(pattern, first + lane, exists(first), fault);
    index = load(first + kCount);
    if (__any_sync(ptx::kFullMask, column >= 0) != 0) visit(first, column);
  }
}

// A part's share of a band's entries, in multiples of `step`.
__device__ __forceinline__ sparse::Span part_of(const sparse::Span& all, u32 part, i64 parts, int step) {
  if (parts == 1) return all;
  const i64 each = divide_up<i64>(divide_up<i64>(all.end - all.begin, step), parts) * step;
  return {all.begin + part * each, lesser(all.begin + (part + 1) * each, all.end)};
}

}  // namespace kernlet::kernels
