// SpMV on CSR by the merge path. A warp takes one run of the path, and shares nothing with other warps.
//
// In each round the lanes compute 256 products without regard to the rows. A segmented scan then leaves each row's sum
// at its last entry, where a lane for each row picks it up. join_runs adds up the rows that cross runs, and reports
// faulty offsets.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::spmv_merge {

using Arguments = MergeArguments;

constexpr int kRoundEntries = kWarpSize * kEntriesInFlight;

template <class Acc>
struct WarpShared {
  union {
    Acc sums[kRoundEntries];
    AlignedArray<Acc, kEntriesInFlight> sums_of_lanes[kWarpSize];
  };
  union {
    bool ends_row[kRoundEntries];
    u64 ends_of_lanes[kWarpSize];
  };
};

// Turns the products into sums that start anew after each end of a row. Only those at an end are complete. It returns
// the sum after the last end, and clears the marks.
template <class Acc>
__device__ __forceinline__ Acc scan_segments(WarpShared<Acc>& shared, Acc carry) {
  const int lane = ptx::lane_index();
  auto own = shared.sums_of_lanes[lane];
  const u64 ends = shared.ends_of_lanes[lane];
  shared.ends_of_lanes[lane] = 0;
  Acc sum = lane == 0 ? carry : 0;
#pragma unroll
  for (int i = 0; i < kEntriesInFlight; ++i) {
    own.values[i] += sum;
    sum = (ends >> 8 * i & 1) != 0 ? 0 : own.values[i];
  }
  shared.sums_of_lanes[lane] = own;

  // A lane's sum reaches back to the nearest lane with an end.
  const int reach =
      min(__clz(static_cast<int>(__ballot_sync(ptx::kFullMask, ends != 0) << (kWarpSize - 1 - lane))), lane);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Acc earlier = __shfl_up_sync(ptx::kFullMask, sum, distance);
    if (distance <= reach) sum += earlier;
  }
  const Acc before = __shfl_up_sync(ptx::kFullMask, sum, 1);
  if (lane > 0 && ends != 0) shared.sums[lane * kEntriesInFlight + __ffsll(static_cast<i64>(ends)) / 8] += before;
  return __shfl_sync(ptx::kFullMask, sum, kWarpSize - 1);
}

// Marks the last entry of each row that ends in this round. `end` is that of the lane's first row.
template <class Acc, class EndOf>
__device__ __forceinline__ void mark_ends(WarpShared<Acc>& shared, int count, int end, int row, const EndOf& end_of) {
#pragma unroll 1
  for (;; end = end_of(row += kWarpSize)) {
    if (end > 0 && end <= count) shared.ends_row[end - 1] = true;
    if (__any_sync(ptx::kFullMask, end > count) != 0) break;
  }
}

// With short rows a round reads their offsets in many turns, each of which would wait for L2.
__device__ __forceinline__ void prefetch_offsets(const sparse::Pattern& pattern, const PathPart& part) {
  const int shift = pattern.wide_offsets ? 3 : 2;
  if (const u32 row = ptx::lane_index() * (128 >> shift); row < part.rows)
    ptx::prefetch_l1(static_cast<const u8*>(pattern.offsets) + (u64{part.first_row + row} << shift));
}

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Acc = CsrAccumulator<T>;
  __shared__ WarpShared<Acc> of_warps[kTile.warps];
  const sparse::Product& p = a.product;
  const int lane = ptx::lane_index();
  const u32 blocks = divide_up<u32>(a.runs, kTile.warps);
  const u32 pass = blockIdx.x / blocks;
  const u32 batch = pass / a.slices;
  const u32 column = pass - batch * a.slices;
  const u32 run = (blockIdx.x - pass * blocks) * kTile.warps + ptx::warp_index();
  WarpShared<Acc>& shared = of_warps[ptx::warp_index()];
  const LaneColumns<T, kTile> b(p.b, batch, column, p.length);
  const T* values = reinterpret_cast<const T*>(p.a.line(batch, 0));
  const i64 partial = (i64{batch} * a.runs + run) * p.length + column;
  shared.ends_of_lanes[lane] = 0;
  if (run >= a.runs) return;
  ptx::griddep_wait<Arch>();

  const MergePath path(a);
  const sparse::Span items = path.items_of(run);
  const PathPart part = path.part(p.pattern, items.begin, items.end);
  const int head_row = static_cast<int>(part.first_row) - 1;
  const auto end_row = static_cast<int>(part.first_row + part.rows);
  if (pass == 0 && lane == 0) a.head_rows[run] = -1;
  prefetch_offsets(p.pattern, part);

  // Mainloop. `row` is the first whose end has not been passed.
  int row = max(head_row, 0);
  Acc carry = 0;
  i64 first = part.first_entry;
  i64 left = part.entries;
  // The first round ends at a multiple of 32 entries, so that later loads take whole cache lines.
  int count = static_cast<int>(lesser<i64>(left, kRoundEntries - (left > kRoundEntries ? first % kWarpSize : 0)));
  LaneEntries<T, kEntriesInFlight> own;
  own.load(p, values, first + lane, count - lane, kWarpSize);
#pragma unroll 1
  do {
    const auto end_of = [&](int of_row) {
      return of_row < end_row ? offset_from(p.pattern, of_row + 1, first, count + 1) : count + 1;
    };
    const int own_end = end_of(row + lane);
    own.check(p.pattern, a.report, first + lane, count - lane, kWarpSize);
    Acc inputs[kEntriesInFlight];
    Acc weights[kEntriesInFlight];
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) {
      inputs[i] = i * kWarpSize + lane < count ? widened(b.load(own.column(i)).values[0]) : 0;
      weights[i] = own.weight(i);
    }
    left -= count;
    const int next_count = static_cast<int>(lesser<i64>(left, kRoundEntries));
    own.load(p, values, first + count + lane, next_count - lane, kWarpSize);

    __syncwarp();
    mark_ends(shared, count, own_end, row + lane, end_of);
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) shared.sums[i * kWarpSize + lane] = weights[i] * inputs[i];
    __syncwarp();
    carry = scan_segments(shared, carry);
    __syncwarp();

#pragma unroll 1
    for (int end = own_end, last_end = 0;; end = end_of(row + lane)) {
      const int before = __shfl_up_sync(ptx::kFullMask, end, 1);
      const bool has_entries = end > (lane == 0 ? last_end : before) && end <= count;
      const Acc sum = has_entries ? shared.sums[end - 1] : 0;
      if (row + lane != head_row) {
        if (end <= count) LaneOutput<Arch, T, kTile>(a, batch, 0, column).write(row + lane, {{sum}});
      } else if (has_entries) {
        reinterpret_cast<Acc*>(a.heads)[partial] = sum;
        if (pass == 0) a.head_rows[run] = head_row;
      }
      const int ended = __popc(__ballot_sync(ptx::kFullMask, end <= count));
      row += ended;
      if (ended < kWarpSize) break;
      last_end = __shfl_sync(ptx::kFullMask, end, kWarpSize - 1);
    }
    first += count;
    count = next_count;
  } while (left > 0);
  if (lane == 0) reinterpret_cast<Acc*>(a.tails)[partial] = carry;
}

}  // namespace kernlet::kernels::spmv_merge
