// Follows the kernels that share out entries and not rows. It checks the offsets, and poisons what faulty ones have
// spoiled. After spmm_merge it also adds up each row that several runs have a part of.
#pragma once

#include "plugins/families/sparse/kernels/spmm_merge.cuh"

namespace kernlet::kernels::join_runs {

using Arguments = MergeArguments;

// A warp takes a run and a few columns. The lanes of one column take turns with the earlier runs' tails.
template <class Acc>
__device__ __forceinline__ void join(const Arguments& a, i64 task) {
  const sparse::Product& p = a.product;
  const int lanes = 1 << a.group_shift;
  const i64 run = task / a.slices % a.runs;
  const i64 batch = task / a.slices / a.runs;
  const i64 column = (task % a.slices << a.group_shift) + ptx::lane_index() % lanes;
  const i64 row = batch < p.batches ? a.head_rows[run] : -1;
  if (row < 0) return;
  const auto partial = [&](const u8* among, i64 of_run) {
    return column < p.length ? reinterpret_cast<const Acc*>(among)[(batch * a.runs + of_run) * p.length + column] : 0;
  };
  const Acc head = partial(a.heads, run);
  const MergePath path(a);
  sparse::Fault fault;
  static_cast<void>(p.pattern.vectors_of(row, fault));
  if (fault.exists()) return;
  Acc sum = 0;
  const int ways = kWarpSize >> a.group_shift;
  const i64 first = greater<i64>(path.item_of(p.pattern, row), 0) / path.run_items;
#pragma unroll 8
  for (i64 earlier = first + (ptx::lane_index() >> a.group_shift); earlier < run; earlier += ways)
    sum += partial(a.tails, earlier);
#pragma unroll 1
  for (int distance = lanes; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(ptx::kFullMask, sum, distance);
  if (ptx::lane_index() < lanes && column < p.length) p.c.write(batch, row, column, {row, column}, sum + head, fault);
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

  if (a.heads != nullptr) join<CsrAccumulator<T>>(a, thread / kWarpSize);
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
