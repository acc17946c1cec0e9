// The trees that take the buckets to a row's total.
#pragma once

#include "plugins/addons/msm/kernels/team.cuh"

namespace kernlet::kernels {

template <class Point>
__device__ __forceinline__ void add_in_memory(Point* to, const Point* from) {
  if (to == nullptr || from->is_infinity()) return;
  const Point other = *from;
  Point sum = *to;
  if (sum.is_infinity()) {
    sum = other;
  } else {
    msm::add_finite(sum, other);
  }
  *to = sum;
}

// Adds leftovers to their owners. Those of one owner are neighbours, and a block sums them in a tree. If they began in
// the block before, their sum is this block's own leftover, for the next launch.
namespace merge {

using Arguments = msm::MergeArguments;

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Point = msm::Xyzz<typename G::Field>;
  constexpr u32 kThreads = kTile.threads();
  const u32 index = grid_thread();
  const auto owner_at = [&](u32 at) { return at < args.leftovers.count ? args.leftovers.owners[at] : msm::kNoKey; };
  const u32 owner = owner_at(index);
  u32 rank = 0;  // Among the block's leftovers of this owner.
  static_assert(kThreads <= 512);
  for (u32 step = 256; step > 0; step /= 2) {
    if (rank + step <= threadIdx.x && owner_at(index - rank - step) == owner) rank += step;
  }
  const bool passes_on = threadIdx.x == 0 && owner != msm::kNoKey && index > 0 && owner_at(index - 1) == owner;
  if (threadIdx.x == 0) args.next.owners[blockIdx.x] = passes_on ? owner : msm::kNoKey;

  Point* own = reinterpret_cast<Point*>(args.leftovers.points) + index;
  bool is_last = false;
  for (u32 step = 1; !is_last; step *= 2) {
    const bool has_partner = owner != msm::kNoKey && rank % (2 * step) == 0 && threadIdx.x + step < kThreads &&
                             owner_at(index + step) == owner;
    is_last = __syncthreads_or(has_partner) == 0;
    Point* to = has_partner ? own : nullptr;
    if (is_last && owner != msm::kNoKey && rank == 0 && !passes_on) to = reinterpret_cast<Point*>(args.buckets) + owner;
    add_in_memory(to, is_last ? own : own + step);
  }
  if (passes_on) reinterpret_cast<Point*>(args.next.points)[blockIdx.x] = *own;
}

}  // namespace merge

// One level of the tree that weighs a set's buckets, with two additions for each bucket in all and no doubling.
//
// After level k, each node of 2^(k + 1) buckets has their sum in its first. In its bucket 2^j it has the sum of those
// whose index has bit j set. The set's first node needs no sum, so bucket 0 keeps its own point, which weighs the most.
// The last level adds these sums, one for each bit of the window, to the total.
namespace fold {

using Arguments = msm::FoldArguments;

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Point = msm::Xyzz<typename G::Field>;
  const msm::Windows& windows = args.windows;
  auto* const buckets = reinterpret_cast<Point*>(args.buckets);
  const u32 index = args.is_in_teams ? grid_thread() / kTeam : grid_thread();
  const u32 node = index / (args.level + 1);
  const int bit = index % (args.level + 1);
  const u32 offset = bit == args.level ? 0 : 1U << bit;
  const bool exists = index < args.additions;
  const bool is_last = args.level == windows.bits - 1;
  const u32 first = is_last ? node << args.level : node << (args.level + 1);

  for (u32 bucket = first; exists && args.level == 0 && bucket < first + (is_last ? 1 : 2); ++bucket) {
    if (args.ends[bucket] == (bucket == 0 ? 0 : args.ends[bucket - 1])) buckets[bucket].zz = {};
  }
  Point* to = nullptr;
  const Point* from = buckets + first + offset;
  if (is_last) {
    const int slot = windows.first_bit(node % windows.sets) + bit;
    const int end = min(windows.first_bit(node % windows.sets + 1), msm::kDigitBits);
    if (exists && slot < end) to = &args.totals.of<Point>(node / windows.sets).slots[slot];
  } else {
    if (exists && (first + offset) % windows.buckets() != 0) to = buckets + first + offset;
    from += 1U << args.level;
  }
  args.is_in_teams ? add_in_teams(to, from) : add_in_memory(to, from);
}

}  // namespace fold
}  // namespace kernlet::kernels
