// Adds the sorted points into their buckets. Every thread has the same number of entries, whatever the buckets' sizes,
// so skewed scalars cost no more than uniform ones. An empty bucket is not written.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/entries.cuh"
#include "plugins/addons/msm/kernels/inlined.cuh"
#include "plugins/addons/msm/kernels/math/points.hpp"

namespace kernlet::kernels::accumulate {

using Arguments = msm::AccumulateArguments;

__device__ __forceinline__ u32 end_of(const Arguments& args, u32 bucket) {
  return __ldg(&args.ends[bucket]) >> args.rounds;
}

// The bucket that holds an entry, which is `first` or a later one. It is usually `first`, so the search gallops.
__device__ __forceinline__ u32 bucket_of(const Arguments& args, u32 entry, u32 first, u32 step) {
  u32 last = min(first + step - 1, args.bucket_count - 1);
  for (; end_of(args, last) <= entry; step *= 2) {
    first = last + 1;
    last = min(last + step, args.bucket_count - 1);
  }
  while (first < last) {
    const u32 middle = (first + last) / 2;
    if (end_of(args, middle) <= entry) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  return first;
}

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Field = typename G::Field;
  using Affine = msm::Affine<Field>;
  using Point = msm::Xyzz<Field>;

  const u32 total = end_of(args, args.bucket_count - 1);
  const u32 run = divide_up(total, args.leftovers.count);
  u32 at = min(grid_thread() * run, total);
  const u32 end = min(at + run, total);
  const auto entry_at = [&](u32 index) {
    return args.entries != nullptr ? __ldg(&args.entries[index])
                                   : index * static_cast<u32>(sizeof(Affine) / msm::kEntryUnit);
  };
  auto* const buckets = reinterpret_cast<Point*>(args.buckets);

  u32 bucket = 0;
  u32 bucket_end = 0;
  Point* target = nullptr;
  u32 owner = msm::kNoKey;
  if (at < end) {
    bucket = bucket_of(args, at, 0, args.bucket_count);
    bucket_end = min(end_of(args, bucket), end);
    if (at > (bucket == 0 ? 0 : end_of(args, bucket - 1))) owner = bucket;
    target = owner == bucket ? reinterpret_cast<Point*>(args.leftovers.points) + grid_thread() : buckets + bucket;
  }
  if (grid_thread() < args.leftovers.count) args.leftovers.owners[grid_thread()] = owner;

  Point sum{};
  for (;;) {
    // Lanes part here, until each has two finite points to add, or has finished.
    Affine point;
    while (target != nullptr) {
      if (at == bucket_end) {
        *target = sum;
        target = nullptr;
        if (at == end) break;
        sum.zz = {};
        bucket = bucket_of(args, at, bucket + 1, 1);
        bucket_end = min(end_of(args, bucket), end);
        target = buckets + bucket;
      }
      const u32 entry = entry_at(at);
      const Affine* place = msm::point_of<Affine>(args.points, entry);
      point = {msm::gather(&place->x), msm::gather(&place->y)};
      ++at;
      if (point.is_infinity()) continue;
      if (entry % 2 != 0) point.y = negated(point.y);
      if (!sum.is_infinity()) break;
      sum = Point::of_finite(point);
    }
    if (__any_sync(~0U, target != nullptr) == 0) return;
    if (target != nullptr) msm::add_finite<msm::HotProducts<Arch, kTile.inlines>>(sum, point);
  }
}

}  // namespace kernlet::kernels::accumulate
