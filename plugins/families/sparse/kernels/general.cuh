// SpMM and SDDMM on the CUDA cores, for any types, strides and sizes.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"
#include "plugins/families/sparse/kernels/bands.cuh"

namespace kernlet::kernels {

// Integers accumulate in i64, f64 in double, and the other floats in float.
template <class T>
using GeneralAccumulator = Choice<sparse::is_integer(T::kDtype), i64, Choice<kIsSame<T, F64>, double, float>>;

// Computes one column of a band's outputs. `ways` neighbouring lanes, a power of two, take turns with its entries.
template <class Acc>
__device__ __forceinline__ void multiply_column(const sparse::Product& p, i64 batch, i64 band, i64 column,
                                                sparse::Fault& fault, int ways = 1) {
  const int way = ptx::lane_index() & (ways - 1);
  const int rows = p.pattern.rows_in(band);
  const sparse::Span span = p.pattern.entries_of(band, fault);
  Acc acc[sparse::kLongestVector];
#pragma unroll
  for (Acc& sum : acc) sum = 0;

  // Mainloop.
#pragma unroll 1
  for (i64 entry = span.begin + way; entry < span.end; entry += ways) {
    const i64 source = p.pattern.column_of(band, entry, fault);
    if (source < 0) continue;
    Acc input = p.b.at<Acc>(batch, source, column);
    if constexpr (kIsSame<Acc, float>) input *= p.block_scale(batch, band, entry);
    const u8* values = p.a.line(batch, p.pattern.value_line(band, entry));
#pragma unroll
    for (int row = 0; row < sparse::kLongestVector; ++row) {
      if (row >= rows) break;
      acc[row] += sparse::load_operand<Acc>(values, p.a.dtype, p.pattern.value_place(entry, row)) * input;
    }
  }

  // Every lane gets the sums, and learns of a fault that another has seen.
  const u32 lanes = ptx::kFullMask >> (kWarpSize - ways) << (ptx::lane_index() - way);
#pragma unroll 1
  for (int distance = 1; distance < ways; distance *= 2) {
#pragma unroll
    for (Acc& sum : acc) sum += __shfl_xor_sync(lanes, sum, distance);
    fault.key = lesser(fault.key, __shfl_xor_sync(lanes, fault.key, distance));
  }
  if (way > 0) return;

  // Epilogue. The accumulators shift down, so that the rolled loop indexes no register array.
#pragma unroll 1
  for (i64 row = band << p.pattern.vector_shift, end = row + rows; row < end; ++row) {
    p.c.write(batch, row, column, {row, column}, acc[0], fault);
#pragma unroll
    for (int i = 1; i < sparse::kLongestVector; ++i) acc[i - 1] = acc[i];
  }
}

namespace spmm_general {

using Arguments = SparseArguments;

// `parts` sets of `ways` threads share a band, and stride over the columns of b.
template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Product& p = a.product;
  const i64 thread = (i64{blockIdx.x} * kTile.threads() + threadIdx.x) >> (__ffs(a.ways) - 1);
  const i64 batch = thread / a.parts / p.pattern.bands();
  const i64 band = thread / a.parts % p.pattern.bands();
  ptx::griddep_wait<Arch>();
  if (batch >= p.batches || (a.marked != nullptr && a.marked[band] == 0)) return;
  sparse::Fault fault;
  for (i64 column = thread % a.parts; column < p.length; column += a.parts)
    multiply_column<GeneralAccumulator<B>>(p, batch, band, column, fault, a.ways);
  if ((threadIdx.x & (a.ways - 1)) != 0) return;
  if (fault.exists()) sparse::poison_rows(p.pattern, band, p.c.to, batch, {thread % a.parts, p.length}, a.parts);
  report_if_any(a.report, fault);
}

}  // namespace spmm_general

namespace sddmm_general {

using Arguments = SparseArguments;

// `parts` warps share a band's entries. A warp computes one value at a time, and its lanes stride over K.
template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Acc = GeneralAccumulator<B>;
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  if (!task.begin<Arch>(p.pattern)) return;
  sparse::Fault fault;
  const sparse::Span span = part_of(p.pattern.vectors_of(task.band, fault), task.part, a.parts, 1);
  for (i64 entry = span.begin; entry < span.end; ++entry) {
    const i64 column = p.pattern.column_of(task.band, entry, fault);
    for (int inside = 0; column >= 0 && inside < p.pattern.vector_length(); ++inside) {
      const i64 row = (task.band << p.pattern.vector_shift) + inside;
      Acc sum = 0;
#pragma unroll 2
      for (i64 k = ptx::lane_index(); row < p.pattern.rows.count && k < p.length; k += kWarpSize)
        sum += p.a.at<Acc>(task.batch, row, k) * p.b.at<Acc>(task.batch, column, k);
      sum = ptx::shfl_reduce_add(sum);
      if (ptx::lane_index() == 0) p.write_sampled(task.batch, row, column, entry, sum, fault);
    }
  }
  report_and_poison(a.report, fault, [&] {
    sparse::poison_entries(p.pattern, task.band, p.c.to, task.batch, false, ptx::lane_index(), kWarpSize);
  });
}

}  // namespace sddmm_general
}  // namespace kernlet::kernels
