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

// A thread takes a run and a column. If its row began many runs earlier, the whole warp adds up their tails. The GPU
// has nothing else to do meanwhile, so the usual row takes few instructions and few loads in turn.
template <class Arch, class T>
__device__ __forceinline__ void join(const Arguments& a, u32 task) {
  using Acc = CsrAccumulator<T>;
  const sparse::Product& p = a.product;
  const auto length = static_cast<u32>(p.length);
  u32 column = task % length;
  u32 run = task / length % a.runs;
  u32 batch = task / length / a.runs;
  ptx::keep_in_register(column);
  ptx::keep_in_register(run);
  ptx::keep_in_register(batch);
  const MergePath path(a);
  ptx::griddep_wait<Arch>();

  const auto* tails = reinterpret_cast<const Acc*>(a.tails);
  const bool has_run = batch < p.batches && run > 0;
  const i64 row = has_run ? a.head_rows[run] : -1;
  const Acc last_tail = load_once(tails + task - length, has_run);
  Acc sum = row >= 0 ? reinterpret_cast<const Acc*>(a.heads)[task] : 0;
  sparse::Fault fault;
  u32 earlier = 0;
  if (row >= 0) {
    const i64 item = row + p.pattern.vectors_of(row, fault).begin - path.entries.begin;
    const i64 before = run * path.run_items - item;
    earlier = before <= path.run_items ? 1 : static_cast<u32>(lesser<i64>(divide_up(before, path.run_items), run));
  }
  if (earlier == 1) sum += last_tail;
  if (earlier > 1 && earlier <= kMostAlone) sum += sum_back(tails + task, length, 1, 1, earlier);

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
  if (row < 0 || fault.exists()) return;
  if (a.is_plain && p.c.to.dtype == T::kDtype) {
    reinterpret_cast<Acc*>(p.c.to.line(batch, row))[column] = sum;
  } else {
    p.c.write(batch, row, column, {row, column}, sum, fault);
  }
}

// Whether any of the thread's rows may have faulty offsets. The first and the last row have more rules than these.
template <class Index>
__device__ __forceinline__ bool may_be_faulty(const sparse::Pattern& pattern, u32 thread, u32 threads) {
  constexpr u32 kInFlight = 8;
  const auto* offsets = static_cast<const Index*>(pattern.offsets);
  const auto rows = static_cast<u32>(pattern.rows.count);
  sparse::Fault fault;
  if (thread == 0 || thread == (rows - 1) % threads) {
    static_cast<void>(pattern.vectors_of(0, fault));
    static_cast<void>(pattern.vectors_of(rows - 1, fault));
  }
  bool is_faulty = fault.exists();
#pragma unroll 1
  for (u64 first = thread; first < rows; first += u64{threads} * kInFlight) {
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i) {
      const Index* own = offsets + min(static_cast<u32>(first) + i * threads, rows - 1);
      const u64 begin = static_cast<u64>(own[0]) - pattern.entries.first;
      const u64 end = static_cast<u64>(own[1]) - pattern.entries.first;
      is_faulty |= (begin > end) | (end > static_cast<u64>(pattern.entries.count));
    }
  }
  return is_faulty;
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
  const u32 thread = blockIdx.x * kTile.threads() + threadIdx.x;
  const u32 threads = gridDim.x * kTile.threads();

  // PDL: the kernel before has waited for whatever writes the offsets, so they can be read meanwhile.
  const bool is_suspect = pattern.wide_offsets ? may_be_faulty<i64>(pattern, thread, threads)
                                               : may_be_faulty<int>(pattern, thread, threads);
  a.heads != nullptr ? join<Arch, T>(a, thread) : ptx::griddep_wait<Arch>();
  if (!is_suspect) return;
#pragma unroll 1
  for (i64 row = thread; row < pattern.rows.count; row += threads) {
    sparse::Fault fault;
    static_cast<void>(pattern.vectors_of(row, fault));
    report_if_any(a.report, fault);
    if (fault.exists()) poison(a, row);
  }
}

}  // namespace kernlet::kernels::join_runs
