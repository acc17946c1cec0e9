// Follows the kernels that share out entries and not rows. It checks the offsets, and poisons what faulty ones have
// spoiled. After SpMM it also adds up each row that several runs have a part of.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::join_runs {

using Arguments = MergeArguments;

constexpr u32 kMostAlone = 16;

// The sum of the tails that are `first`, `first + step` and so on runs before `own`: kMostAlone of them, up to `last`.
template <class Acc>
__device__ __forceinline__ Acc sum_back(const Acc* own, u32 length, u32 first, u32 step, u32 last) {
  Acc tails[kMostAlone];
#pragma unroll
  for (u32 i = 0; i < kMostAlone; ++i)
    tails[i] = load_once(own - (first + i * step) * length, first + i * step <= last);
  Acc sum = 0;
#pragma unroll
  for (const Acc tail : tails) sum += tail;
  return sum;
}

// A thread takes a run and a column. If its row began many runs earlier, the whole warp adds up their tails.
template <class Acc>
__device__ __forceinline__ void join(const Arguments& a, u32 task) {
  const sparse::Product& p = a.product;
  const auto length = static_cast<u32>(p.length);
  const u32 run = task / length % a.runs;
  const u32 batch = task / length / a.runs;
  const auto* tails = reinterpret_cast<const Acc*>(a.tails);
  if (batch < p.batches && run > 0) ptx::prefetch_l1(tails + task - length);  // The usual row needs only this one.
  const i64 row = batch < p.batches ? a.head_rows[run] : -1;
  Acc sum = row >= 0 ? reinterpret_cast<const Acc*>(a.heads)[task] : 0;
  sparse::Fault fault;
  u32 earlier = 0;
  if (row >= 0) {
    const MergePath path(a);
    const i64 item = row + p.pattern.vectors_of(row, fault).begin - path.entries.begin;
    const i64 before = run * path.run_items - item;
    earlier =
        before <= path.run_items ? min(run, 1U) : static_cast<u32>(lesser<i64>(divide_up(before, path.run_items), run));
  }
  if (earlier > 0 && earlier <= kMostAlone) sum += sum_back(tails + task, length, 1, 1, earlier);

  // The warp serves a few neighbouring lanes at a time, and with one column of b only the first.
#pragma unroll 1
  for (u32 waiting = __ballot_sync(ptx::kFullMask, earlier > kMostAlone); waiting != 0;) {
    const int columns = length == 1 ? 1 : 4;
    const int first = __ffs(static_cast<int>(waiting)) - 1;
    const int lane = ptx::lane_index();
    const int served = min(first + lane % columns, kWarpSize - 1);
    const u32 count = __shfl_sync(ptx::kFullMask, earlier > kMostAlone ? earlier : 0, served);
    Acc part = 0;
#pragma unroll 1
    for (u32 back = 1 + lane / columns; back <= count; back += kMostAlone * kWarpSize / columns)
      part += sum_back(tails + (task - lane + served), length, back, kWarpSize / columns, count);
#pragma unroll 1
    for (int distance = columns; distance < kWarpSize; distance *= 2)
      part += __shfl_xor_sync(ptx::kFullMask, part, distance);
    part = __shfl_sync(ptx::kFullMask, part, (lane - first) & (columns - 1));
    if (lane >= first && lane < first + columns && earlier > kMostAlone) sum += part;
    waiting &= ~(((1U << columns) - 1) << first);
  }
  if (row >= 0 && !fault.exists()) p.c.write(batch, row, task % length, {row, task % length}, sum, fault);
}

__device__ __noinline__ void poison(const Arguments& a, i64 row) {
  const sparse::Product& p = a.product;
  for (i64 batch = 0; batch < p.batches; ++batch) {
    if (a.heads != nullptr) {
      sparse::poison_row(p.c.to, batch, row, {0, p.length});
    } else {
      sparse::poison_entries(p.pattern, row, p.c.to, batch, true);
    }
  }
}

template <class Arch, class A, class T, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Pattern& pattern = a.product.pattern;
  const i64 thread = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  const i64 threads = i64{gridDim.x} * kTile.threads();

  // PDL: the kernel before has waited for whatever writes the offsets, so they can be read meanwhile.
  sparse::Fault fault;
#pragma unroll 4
  for (i64 row = thread; row < pattern.rows.count; row += threads) static_cast<void>(pattern.vectors_of(row, fault));
  ptx::griddep_wait<Arch>();

  if (a.heads != nullptr) join<CsrAccumulator<T>>(a, static_cast<u32>(thread));
  if (!fault.exists()) return;
  report_if_any(a.report, fault);
#pragma unroll 1
  for (i64 row = thread; row < pattern.rows.count; row += threads) {
    sparse::Fault own;
    static_cast<void>(pattern.vectors_of(row, own));
    if (own.exists()) poison(a, row);
  }
}

}  // namespace kernlet::kernels::join_runs
