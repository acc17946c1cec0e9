// Adds the sorted points into their buckets. Every thread has the same number of entries, whatever the buckets' sizes,
// so skewed scalars cost no more than uniform ones. An empty bucket is not written.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/math/points.hpp"
#include "plugins/addons/msm/kernels/warp_team.cuh"

namespace kernlet::kernels::accumulate {

using Arguments = msm::AccumulateArguments;

// The bucket that holds an entry, which is `first` or a later one. It is usually `first`, so the search gallops.
__device__ __forceinline__ u32 bucket_of(const Arguments& args, u32 entry, u32 first, u32 step) {
  u32 last = min(first + step - 1, args.bucket_count - 1);
  for (; __ldg(&args.ends[last]) <= entry; step *= 2) {
    first = last + 1;
    last = min(last + step, args.bucket_count - 1);
  }
  while (first < last) {
    const u32 middle = (first + last) / 2;
    if (__ldg(&args.ends[middle]) <= entry) {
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
  using Team = msm::WarpTeam<Arch, Arch::kMmaDepth != 0>;
  static_assert(kTile.warps <= msm::kMostTeamWarps);
  constexpr u32 kAhead = 2;  // Entries, whose points are on their way to L2.

  const u32 total = args.ends[args.bucket_count - 1];
  const u32 run = divide_up(total, args.leftovers.count);
  u32 at = min(grid_thread() * run, total);
  const u32 end = min(at + run, total);
  const auto address_of = [&](u32 entry) { return args.points + u64{entry / 2} * 16; };
  auto* const buckets = reinterpret_cast<Point*>(args.buckets);

  u32 bucket = 0;
  u32 bucket_end = 0;
  Point* target = nullptr;
  u32 owner = msm::kNoKey;
  if (at < end) {
    bucket = bucket_of(args, at, 0, args.bucket_count);
    bucket_end = min(args.ends[bucket], end);
    if (at > (bucket == 0 ? 0 : args.ends[bucket - 1])) owner = bucket;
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
        bucket_end = min(__ldg(&args.ends[bucket]), end);
        target = buckets + bucket;
      }
      const u32 entry = __ldg(&args.entries[at]);
      point = *reinterpret_cast<const Affine*>(address_of(entry));
      const u8* ahead = address_of(__ldg(&args.entries[min(at + kAhead, end - 1)]));
#pragma unroll
      for (int offset = 0; offset < sizeof(Affine); offset += 32) ptx::prefetch_l2(ahead + offset);
      ++at;
      if (point.is_infinity()) continue;
      if (entry % 2 != 0) point.y = -point.y;
      if (!sum.is_infinity()) break;
      sum = Point::of_finite(point);
    }
    if (!Team::any(target != nullptr)) return;
    msm::add_finite<Team>(sum, point, target == nullptr);
  }
}

}  // namespace kernlet::kernels::accumulate
