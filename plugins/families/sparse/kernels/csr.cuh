// What the CSR kernels share: a lane's part of a dense row, and the search for a row among the offsets.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"
#include "plugins/families/sparse/kernels/bands.cuh"

namespace kernlet::kernels {

template <class T>
using CsrAccumulator = Choice<kIsSame<T, F64>, double, float>;

template <class T>
__device__ __forceinline__ CsrAccumulator<T> widened(const T& value) {
  if constexpr (kIsSame<T, F64>) {
    return value.value;
  } else {
    return value.widen();
  }
}

__device__ __forceinline__ float not_a_number() { return float_from_bits(~0U); }

// The rows of a dense operand, as one lane reads them: the same 16 bytes of each, or the same one value.
template <class T, CsrTile kTile>
class LaneColumns {
 public:
  static constexpr int kCount = kTile.has_chunks ? kChunkBytes / sizeof(T) : 1;
  using Values = AlignedArray<T, kCount>;
  using Sums = AlignedArray<CsrAccumulator<T>, kCount>;

  __device__ __forceinline__ LaneColumns(const sparse::Matrices& from, i64 batch, i64 column, i64 columns)
      : exists_(column < columns) {
    const bool by_columns = !kTile.has_chunks && from.by_columns;
    first_ = from.line(batch, 0) + column * (by_columns ? from.pitch : i64{sizeof(T)});
    pitch_ = by_columns ? sizeof(T) : static_cast<u32>(from.pitch);
    ptx::keep_in_register(first_);
  }

  // A negative row gives zeros.
  [[nodiscard]] __device__ __forceinline__ Values load(int row) const {
    const u8* from = first_ + u64{pitch_} * static_cast<u32>(row);
    if constexpr (kTile.has_chunks) {
      const uint4 chunk = ptx::ld_global_v4_or_zero(from, exists_ && row >= 0);
      Values values;
      memcpy(&values, &chunk, sizeof(chunk));
      return values;
    } else {
      return exists_ && row >= 0 ? *reinterpret_cast<const Values*>(from) : Values{};
    }
  }

 private:
  const u8* first_;
  u32 pitch_;
  bool exists_;
};

template <class Sums, class Acc, class Values>
__device__ __forceinline__ void add_product(Sums& sums, Acc weight, const Values& row) {
#pragma unroll
  for (int i = 0; i < sizeof(row) / sizeof(row.values[0]); ++i)
    sums.values[i] = fused_multiply_add(weight, widened(row.values[i]), sums.values[i]);
}

template <class Acc, int kCount>
__device__ __forceinline__ void add_to(AlignedArray<Acc, kCount>& sums, const AlignedArray<Acc, kCount>& others) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums.values[i] += others.values[i];
}

// Writes a lane's sums to any row of SpMM's output.
template <class Arch, class T, CsrTile kTile>
class LaneOutput {
 public:
  using Sums = typename LaneColumns<T, kTile>::Sums;

  __device__ __forceinline__ LaneOutput(const sparse::Product& p, u32 batch, i64 column)
      : p_(p), batch_(batch), column_(column) {
    const sparse::Output& c = p.c;
    is_plain_ = c.to.dtype == T::kDtype && !c.is_scaled() && column + kCount <= p.length &&
                (kTile.has_chunks ? c.has_aligned_rows() : !c.to.by_columns);
  }

  __device__ __forceinline__ void write(i64 row, const Sums& sums) const {
    T* to = reinterpret_cast<T*>(p_.c.to.line(batch_, row)) + column_;
    if (!is_plain_) {
      if (column_ < p_.length) write_each(p_, batch_, row, column_, sums);
    } else if constexpr (sizeof(T) > 2) {
      *reinterpret_cast<Sums*>(to) = sums;
    } else if constexpr (kTile.has_chunks) {
      store_array<Arch>(to, sums, [](int) { return 1.0F; });
    } else {
      *to = T::from(sums.values[0]);
    }
  }

 private:
  static constexpr int kCount = LaneColumns<T, kTile>::kCount;

  // The sums shift down, so that the rolled loop indexes no register array.
  static __device__ __noinline__ void write_each(const sparse::Product& p, u32 batch, i64 row, i64 column, Sums sums) {
    sparse::Fault unused;  // Only integers overflow.
#pragma unroll 1
    for (const i64 end = lesser(column + kCount, p.length); column < end; ++column) {
      p.c.write(batch, row, column, {row, column}, sums.values[0], unused);
#pragma unroll
      for (int i = 1; i < kCount; ++i) sums.values[i - 1] = sums.values[i];
    }
  }

  const sparse::Product& p_;
  u32 batch_;
  i64 column_;
  bool is_plain_;
};

// An entry of SpMM. One with a faulty index weighs NaN and has no column, which poisons its row.
template <class T>
struct CsrEntry {
  int column = -1;
  CsrAccumulator<T> weight = 0;
};

// An entry whose loads are in flight.
template <class T>
struct PrefetchedEntry {
  PrefetchedIndex index;
  T value;

  static __device__ __forceinline__ PrefetchedEntry load(const sparse::Product& p, u32 batch, i64 entry, bool exists) {
    return {PrefetchedIndex::load(p.pattern, PrefetchedIndex::words_of(p.pattern, entry), exists),
            exists ? reinterpret_cast<const T*>(p.a.line(batch, 0))[entry] : T{}};
  }

  [[nodiscard]] __device__ __forceinline__ CsrEntry<T> checked(const sparse::Pattern& pattern, i64 entry, bool exists,
                                                               sparse::Fault& fault) const {
    if (!exists) return {};
    if (index.high == 0 && index.low < static_cast<u32>(pattern.columns.whole))
      return {static_cast<int>(index.low), widened(value)};
    fault.note(sparse::kBadIndex, pattern.entries.first + entry);
    return {-1, not_a_number()};
  }
};

// A row's first entry, which is inside the piece whatever the offsets hold.
__device__ __forceinline__ i64 clamped_offset(const sparse::Pattern& pattern, i64 row) {
  const i64 given = load_index(pattern.offsets, pattern.wide_offsets, row);
  return lesser(greater(given, pattern.entries.first) - pattern.entries.first, pattern.entries.count);
}

// The entries of the piece's rows. A piece may be given those of other rows too.
__device__ __forceinline__ sparse::Span entries_of_piece(const sparse::Pattern& pattern) {
  if (pattern.rows.count == pattern.rows.whole) return {0, pattern.entries.count};
  const i64 begin = clamped_offset(pattern, 0);
  return {begin, greater(begin, clamped_offset(pattern, pattern.rows.count))};
}

// The first of `count` rows for which `is_before` is false, or `count`. The warp tests 32 rows in each step.
template <class IsBefore>
__device__ __forceinline__ i64 partition_point(i64 count, const IsBefore& is_before) {
  i64 first = 0;
  while (count > 0) {
    const i64 step = count / kWarpSize + 1;
    const i64 own = (ptx::lane_index() + 1) * step - 1;
    const i64 skipped = __popc(__ballot_sync(ptx::kFullMask, own < count && is_before(first + own))) * step;
    first += skipped;
    count = lesser(count - skipped, step - 1);
  }
  return first;
}

}  // namespace kernlet::kernels
