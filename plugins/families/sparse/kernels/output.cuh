// How the sparse kernels write their sums, and report their faults.
#pragma once

#include "core/formats/sparse/poison.hpp"
#include "plugins/families/sparse/kernels/layout.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ void report_if_any(Report* report, const sparse::Fault& fault) {
  if (fault.exists()) report_fault(report, static_cast<Report::Cause>(fault.cause()), fault.index());
}

// By the whole warp. If any lane has seen a fault, it reports that and has all of them poison, after their writes.
template <class Poison>
__device__ __forceinline__ void report_and_poison(Report* report, const sparse::Fault& fault, const Poison& poison) {
  if (__any_sync(ptx::kFullMask, fault.exists()) == 0) return;
  __syncwarp();
  poison();
  report_if_any(report, fault);
}

// Values that one or two instructions move.
template <class T, int kCount>
struct alignas(lesser<int>(sizeof(T) * kCount, kChunkBytes)) Run {
  T values[kCount];
};

// Of two lanes so far apart, the lower gets both firsts and the higher both seconds.
template <class T>
__device__ __forceinline__ void trade(T& first, T& second, int distance) {
  const bool is_higher = (ptx::lane_index() & distance) != 0;
  const T other = __shfl_xor_sync(ptx::kFullMask, is_higher ? first : second, distance);
  first = is_higher ? other : first;
  second = is_higher ? second : other;
}

// Calls `visit` with a value of the output's element type.
template <class Sum, class Visit>
__device__ __forceinline__ void with_output_type(int dtype, const Visit& visit) {
  if constexpr (sparse::kIsExact<Sum>) {
    if (dtype == sparse::kI32) return visit(int{});
    if (sparse::is_integer(dtype)) return visit(i64{});
  }
  with_float_type(dtype, visit);
}

// An even number of neighbouring sums. Only floats ask `factor_of` a sum's place in the run. Gives the first whose
// integer does not fit, or -1.
template <class Arch, class T, class Sum, int kCount, class Factor>
__device__ __forceinline__ int store_run(T* to, const Run<Sum, kCount>& sums, const Factor& factor_of) {
  int unfit = -1;
  if constexpr (kIsSame<T, int> || kIsSame<T, i64>) {
    Run<T, kCount> run;
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      run.values[i] = static_cast<T>(sums.values[i]);
      if (run.values[i] == sums.values[i]) continue;
      run.values[i] = kPoisonedI32;
      unfit = i;
    }
    *reinterpret_cast<Run<T, kCount>*>(to) = run;
  } else {
    Run<float, kCount> scaled;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled.values[i] = static_cast<float>(sums.values[i]) * factor_of(i);
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<Run<float, kCount>*>(to) = scaled;
    } else {
      Run<u32, kCount / 2> pairs;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i)
        pairs.values[i] = ptx::cvt_rn_x2<Arch, T>(scaled.values[2 * i], scaled.values[2 * i + 1]);
      *reinterpret_cast<Run<u32, kCount / 2>*>(to) = pairs;
    }
  }
  return unfit;
}

// The part of the output that a patch goes to. It may be smaller than the patch, or empty.
struct Window {
  i64 batch;
  i64 row;
  i64 column;
  int rows;
  int columns;
};

template <class Arch, class T, class Sum, int kRows, int kColumns>
__device__ __forceinline__ void write_runs(Patch<Sum, kRows, kColumns>& patch, const sparse::Output& c, const Window& w,
                                           u8* corner, sparse::Fault& fault) {
  const bool turned = c.to.by_columns;
  const int lanes_along = (turned ? kRows : kColumns) / 4;
  static_assert(kColumns <= 4 * kWarpSize, "a warp writes whole lines");
  const int place = ptx::lane_index() % lanes_along * 4;
  if (place >= (turned ? w.rows : w.columns)) return;
  const bool is_scaled = c.is_scaled();
#pragma unroll 2
  for (int pass = 0; pass < kRows * kColumns / 4 / kWarpSize; ++pass) {
    const int line = (pass * kWarpSize + ptx::lane_index()) / lanes_along;
    if (line >= (turned ? w.columns : w.rows)) continue;
    const auto row_of = [&](int i) { return w.row + (turned ? place + i : line); };
    const auto column_of = [&](int i) { return w.column + (turned ? line : place + i); };
    const auto sums =
        reinterpret_cast<const Run<Sum, 4>&>(patch.at(turned, turned ? place : line, turned ? line : place));
    const int unfit = store_run<Arch>(reinterpret_cast<T*>(corner + line * c.to.pitch) + place, sums, [&](int i) {
      return is_scaled ? c.factor_at(w.batch, row_of(i), column_of(i)) : 1.0F;
    });
    if (unfit >= 0) c.note_overflow(w.batch, {row_of(unfit), column_of(unfit)}, fault);
  }
}

// By the whole warp, once it has filled the patch.
template <class Arch, class Sum, int kRows, int kColumns>
__device__ __forceinline__ void write_patch(Patch<Sum, kRows, kColumns>& patch, const sparse::Output& c,
                                            const Window& w, sparse::Fault& fault) {
  __syncwarp();
  const bool turned = c.to.by_columns;
  const int size = sparse::bits_in(c.to.dtype) / 8;
  const int along = turned ? w.rows : w.columns;
  u8* corner = c.to.line(w.batch, turned ? w.column : w.row) + (turned ? w.row : w.column) * size;
  if (along % 4 == 0 && ((reinterpret_cast<u64>(corner) | c.to.pitch) & (min(4 * size, kChunkBytes) - 1)) == 0) {
    with_output_type<Sum>(c.to.dtype, [&]<class T>(T) { write_runs<Arch, T>(patch, c, w, corner, fault); });
  } else if (w.rows > 0 && w.columns > 0) {
#pragma unroll 1
    for (int item = ptx::lane_index(); item < w.rows * w.columns; item += kWarpSize) {
      const int row = turned ? item % along : item / along;
      const int column = turned ? item / along : item % along;
      c.write(w.batch, w.row + row, w.column + column, {w.row + row, w.column + column}, patch.at(turned, row, column),
              fault);
    }
  }
  __syncwarp();
}

}  // namespace kernlet::kernels
