// The sparse kernels' epilogue: it scales, converts and stores the accumulators, and reports faults.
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

// The whole warp calls this after its stores. If any lane has seen a fault, all lanes poison what that has spoiled.
template <class Poison>
__device__ __forceinline__ void report_and_poison(Report* report, const sparse::Fault& fault, const Poison& poison) {
  if (__any_sync(ptx::kFullMask, fault.exists()) == 0) return;
  __syncwarp();
  // The barrier above orders the other lanes' results before the poison.
  poison();
  report_if_any(report, fault);
}

// Neighbouring values that one or two instructions move.
template <class T, int kCount>
struct alignas(lesser<int>(sizeof(T) * kCount, kChunkBytes)) AlignedArray {
  T values[kCount];
};

template <class Acc, int kCount>
__device__ __forceinline__ void add_to(AlignedArray<Acc, kCount>& sums, const AlignedArray<Acc, kCount>& others) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums.values[i] += others.values[i];
}

// Transposes 2 x 2 between two lanes `distance` apart: the lower gets both firsts, and the higher both seconds.
template <class T>
__device__ __forceinline__ void exchange_with_lane(T& first, T& second, int distance) {
  const bool is_higher = (ptx::lane_index() & distance) != 0;
  const T other = __shfl_xor_sync(ptx::kFullMask, is_higher ? first : second, distance);
  first = is_higher ? other : first;
  second = is_higher ? second : other;
}

// Calls `visit` with a value of the output's element type.
template <class Acc, class Visit>
__device__ __forceinline__ void with_output_type(int dtype, const Visit& visit) {
  if constexpr (sparse::kIsExact<Acc>) {
    if (dtype == sparse::kI32) return visit(int{});
    if (sparse::is_integer(dtype)) return visit(i64{});
  }
  with_float_type(dtype, visit);
}

// Stores an even number of neighbouring accumulators. A float output is multiplied by `factor_of(i)`. Returns the
// index of the first integer that overflows, or -1.
template <class Arch, class T, class Acc, int kCount, class Factor>
__device__ __forceinline__ int store_array(T* to, const AlignedArray<Acc, kCount>& acc, const Factor& factor_of) {
  int overflowed = -1;
  if constexpr (kIsSame<T, int> || kIsSame<T, i64>) {
    AlignedArray<T, kCount> converted;
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      converted.values[i] = static_cast<T>(acc.values[i]);
      if (converted.values[i] == acc.values[i]) continue;
      converted.values[i] = kPoisonedI32;
      overflowed = i;
    }
    *reinterpret_cast<AlignedArray<T, kCount>*>(to) = converted;
  } else {
    AlignedArray<float, kCount> scaled;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled.values[i] = static_cast<float>(acc.values[i]) * factor_of(i);
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<AlignedArray<float, kCount>*>(to) = scaled;
    } else {
      AlignedArray<u32, kCount / 2> pairs;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i)
        pairs.values[i] = ptx::cvt_rn_x2<Arch, T>(scaled.values[2 * i], scaled.values[2 * i + 1]);
      *reinterpret_cast<AlignedArray<u32, kCount / 2>*>(to) = pairs;
    }
  }
  return overflowed;
}

// The part of the output that an epilogue tile goes to. It may be smaller than the tile, or empty.
struct Window {
  i64 batch;
  i64 row;
  i64 column;
  int rows;
  int columns;
};

// Each lane stores four neighbouring values of a line at a time.
template <class Arch, class T, class Acc, int kRows, int kColumns>
__device__ __forceinline__ void write_vectorized(EpilogueTile<Acc, kRows, kColumns>& staging, const sparse::Output& c,
                                                 const Window& w, u8* corner, sparse::Fault& fault) {
  const bool transposed = c.to.by_columns;
  const int lanes_along = (transposed ? kRows : kColumns) / 4;
  static_assert(kColumns <= 4 * kWarpSize, "a warp writes whole lines");
  const int place = ptx::lane_index() % lanes_along * 4;
  if (place >= (transposed ? w.rows : w.columns)) return;
  const bool is_scaled = c.is_scaled();
#pragma unroll 2
  for (int pass = 0; pass < kRows * kColumns / 4 / kWarpSize; ++pass) {
    const int line = (pass * kWarpSize + ptx::lane_index()) / lanes_along;
    if (line >= (transposed ? w.columns : w.rows)) continue;
    const auto row_of = [&](int i) { return w.row + (transposed ? place + i : line); };
    const auto column_of = [&](int i) { return w.column + (transposed ? line : place + i); };
    const auto acc = reinterpret_cast<const AlignedArray<Acc, 4>&>(
        staging.at(transposed, transposed ? place : line, transposed ? line : place));
    const int overflowed = store_array<Arch>(reinterpret_cast<T*>(corner + line * c.to.pitch) + place, acc, [&](int i) {
      return is_scaled ? c.factor_at(w.batch, row_of(i), column_of(i)) : 1.0F;
    });
    if (overflowed >= 0) c.note_overflow(w.batch, {row_of(overflowed), column_of(overflowed)}, fault);
  }
}

// The whole warp calls this once it has filled `staging`.
template <class Arch, class Acc, int kRows, int kColumns>
__device__ __forceinline__ void write_epilogue_tile(EpilogueTile<Acc, kRows, kColumns>& staging,
                                                    const sparse::Output& c, const Window& w, sparse::Fault& fault) {
  __syncwarp();
  const bool transposed = c.to.by_columns;
  const int size = sparse::bits_in(c.to.dtype) / 8;
  const int along = transposed ? w.rows : w.columns;
  u8* corner = c.to.line(w.batch, transposed ? w.column : w.row) + (transposed ? w.row : w.column) * size;
  if (along % 4 == 0 && ((reinterpret_cast<u64>(corner) | c.to.pitch) & (min(4 * size, kChunkBytes) - 1)) == 0) {
    with_output_type<Acc>(c.to.dtype, [&]<class T>(T) { write_vectorized<Arch, T>(staging, c, w, corner, fault); });
  } else if (w.rows > 0 && w.columns > 0) {
#pragma unroll 1
    for (int item = ptx::lane_index(); item < w.rows * w.columns; item += kWarpSize) {
      const int row = transposed ? item % along : item / along;
      const int column = transposed ? item / along : item % along;
      c.write(w.batch, w.row + row, w.column + column, {w.row + row, w.column + column},
              staging.at(transposed, row, column), fault);
    }
  }
  __syncwarp();  // The caller may refill the tile.
}

}  // namespace kernlet::kernels
