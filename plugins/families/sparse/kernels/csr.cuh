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
  static constexpr int kCount = kTile.chunks > 0 ? kChunkBytes / sizeof(T) : 1;
  using Values = AlignedArray<T, kCount>;
  using Sums = AlignedArray<CsrAccumulator<T>, kCount>;

  // A lane past the last column reads the first, and its sums are not used.
  __device__ __forceinline__ LaneColumns(const sparse::Matrices& from, u32 batch, i64 column, i64 columns) {
    const bool by_columns = kTile.chunks == 0 && from.by_columns;
    first_ = from.line(batch, 0) + (column < columns ? column : 0) * (by_columns ? from.pitch : i64{sizeof(T)});
    pitch_ = by_columns ? u32{sizeof(T)} : static_cast<u32>(from.pitch);
    ptx::keep_in_register(first_);
    ptx::keep_in_register(pitch_);
  }

  [[nodiscard]] __device__ __forceinline__ Values load(u32 row, int later_bytes = 0) const {
    const u8* from = first_ + u64{pitch_} * row + later_bytes;
    __builtin_assume(__isGlobal(from) != 0);
    return *reinterpret_cast<const Values*>(from);
  }

  // A negative row gives zeros.
  [[nodiscard]] __device__ __forceinline__ Values load_or_zero(int row) const {
    if constexpr (kTile.chunks > 0) {
      const uint4 chunk = ptx::ld_global_v4_or_zero(first_ + u64{pitch_} * static_cast<u32>(row), row >= 0);
      Values values;
      memcpy(&values, &chunk, sizeof(chunk));
      return values;
    } else {
      return row >= 0 ? load(row) : Values{};
    }
  }

  __device__ __forceinline__ void advance(i64 bytes) { first_ += bytes; }

 private:
  const u8* first_;
  u32 pitch_;
};

template <class Sums, class Acc, class Values>
__device__ __forceinline__ void add_product(Sums& sums, Acc weight, const Values& row) {
#pragma unroll
  for (int i = 0; i < sizeof(row) / sizeof(row.values[0]); ++i)
    sums.values[i] = fused_multiply_add(weight, widened(row.values[i]), sums.values[i]);
}

// Writes a lane's sums to the rows of SpMM's output, counted from `first_row`.
template <class Arch, class T, CsrTile kTile>
class LaneOutput {
 public:
  using Sums = typename LaneColumns<T, kTile>::Sums;

  template <class Arguments>
  __device__ __forceinline__ LaneOutput(const Arguments& a, u32 batch, i64 first_row, i64 column)
      : p_(a.product), batch_(batch), first_row_(first_row), column_(column) {
    plain_ = a.is_plain && column < p_.length ? p_.c.to.line(batch, first_row) + column * sizeof(T) : nullptr;
    ptx::keep_in_register(plain_);
  }

  __device__ __forceinline__ void write(u32 row, const Sums& sums) const {
    T* to = reinterpret_cast<T*>(const_cast<u8*>(plain_) + u64{static_cast<u32>(p_.c.to.pitch)} * row);
    __builtin_assume(__isGlobal(to) != 0);
    if (plain_ == nullptr) {
      write_each(p_, batch_, first_row_ + row, column_, sums);
    } else if constexpr (sizeof(T) > 2) {
      *reinterpret_cast<Sums*>(to) = sums;
    } else if constexpr (kTile.chunks > 0) {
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
  i64 first_row_;
  i64 column_;
  const u8* plain_;
};

// A predicated load that leaves the L1 cache to b. It gives zeros unless `valid`.
template <class T>
__device__ __forceinline__ T load_once(const T* from, bool valid) {
#if __CUDA_ARCH__ >= 750
#define KL_LOAD_ONCE(type, constraint)                                                                   \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L1::no_allocate." type " %0, [%1]; }" \
               : constraint(bits)                                                                        \
               : "l"(from), "r"(static_cast<u32>(valid)))
  Choice<sizeof(T) == 2, u16, Choice<sizeof(T) == 4, u32, u64>> bits = 0;
  if constexpr (sizeof(T) == 2) KL_LOAD_ONCE("u16", "+h");
  if constexpr (sizeof(T) == 4) KL_LOAD_ONCE("u32", "+r");
  if constexpr (sizeof(T) == 8) KL_LOAD_ONCE("u64", "+l");
#undef KL_LOAD_ONCE
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
#else
  return valid ? *from : T{};
#endif
}

// kCount entries of SpMM for each lane, `gap` apart. The first `count` of the entries from `first` on exist.
template <class T, int kCount>
class LaneEntries {
 public:
  // Nothing uses the loads' results before `check`, so they do not stall the warp.
  __device__ __forceinline__ void load(const sparse::Product& p, const T* values, i64 first, int count, int gap) {
    const u32* words = PrefetchedIndex::words_of(p.pattern, first);
    high_ = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) weights_[i] = load_once(values + first + i * gap, i * gap < count);
    if (p.pattern.wide_indices) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint2 index = load_once(reinterpret_cast<const uint2*>(words) + i * gap, i * gap < count);
        columns_[i] = index.x;
        high_ |= index.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) columns_[i] = load_once(words + i * gap, i * gap < count);
    }
  }

  // Reports each faulty index, and gives its entry the weight NaN, which poisons its row. The matrix has a column.
  __device__ __forceinline__ void check(const sparse::Pattern& pattern, Report* report, i64 first, int count, int gap) {
    u32 highest = high_ != 0 ? ~0U : 0;
#pragma unroll
    for (const u32 column : columns_) highest = max(highest, column);
    if (highest < static_cast<u32>(pattern.columns.whole)) return;
    const u32 faulty = report_indices(pattern, report, first, min(count, kCount * gap), gap);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((faulty >> i & 1) == 0) continue;
      columns_[i] = 0;
      memset(&weights_[i], 0xFF, sizeof(T));
    }
  }

  [[nodiscard]] __device__ __forceinline__ u32 column(int i) const { return columns_[i]; }
  [[nodiscard]] __device__ __forceinline__ CsrAccumulator<T> weight(int i) const { return widened(weights_[i]); }

 private:
  // Returns a bit for each faulty entry.
  static __device__ __noinline__ u32 report_indices(const sparse::Pattern& pattern, Report* report, i64 first,
                                                    int count, int gap) {
    u32 faulty = 0;
    sparse::Fault fault;
#pragma unroll 1
    for (int i = 0; i * gap < count; ++i)
      faulty |= pattern.checked_column(first + i * gap, pattern.index_of(first + i * gap), fault) < 0 ? 1 << i : 0;
    report_if_any(report, fault);
    return faulty;
  }

  u32 columns_[kCount];
  u32 high_;  // The bits in the high words of 64-bit indices.
  T weights_[kCount];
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

// The first of `count` rows for which `slope * row + offsets[row]` is at least `least`, or `count`. Each half of the
// warp searches on its own, and tests 16 rows in a step. There are fewer than 2^31 rows.
__device__ __forceinline__ u32 first_row_from(const sparse::Pattern& pattern, u32 count, u32 slope, i64 least) {
  constexpr int kLanes = kWarpSize / 2;
  const int lane = ptx::lane_index();
  u32 first = 0;
#pragma unroll 1
  for (u32 most = count; most > 0; most /= kLanes) {
    const u32 step = most / kLanes + 1;
    const u32 row = first + (lane % kLanes + 1) * step - 1;
    const bool is_before = row < count && load_index(pattern.offsets, pattern.wide_offsets, row) < least - slope * row;
    first += __popc(__ballot_sync(ptx::kFullMask, is_before) >> (lane & kLanes) & 0xFFFF) * step;
  }
  return first;
}

// A stretch of the merge path. Row r is item r + offsets[r] of the path, and its entries follow it.
struct PathPart {
  u32 first_row;  // The rows that begin in it.
  u32 rows;
  i64 first_entry;
  i64 entries;
};

struct MergePath {
  sparse::Span entries;
  i64 items;
  i64 run_items;

  __device__ __forceinline__ explicit MergePath(const MergeArguments& a)
      : entries(entries_of_piece(a.product.pattern)),
        items(a.product.pattern.rows.count + entries.end - entries.begin),
        run_items(a.run_items != 0 ? a.run_items : divide_up<i64>(items, a.runs)) {}

  [[nodiscard]] __device__ __forceinline__ sparse::Span items_of(u32 run) const {
    return {lesser(run * run_items, items), lesser((run + 1) * run_items, items)};
  }

  // The whole warp calls this. The clamps change nothing unless the offsets are faulty.
  [[nodiscard]] __device__ __forceinline__ PathPart part(const sparse::Pattern& pattern, i64 begin, i64 end) const {
    const i64 item = ptx::lane_index() < kWarpSize / 2 ? begin : end;
    const u32 own =
        first_row_from(pattern, static_cast<u32>(pattern.rows.count), 1, item + pattern.entries.first + entries.begin);
    const u32 first_row = __shfl_sync(ptx::kFullMask, own, 0);
    const i64 rows =
        lesser<i64>(max(__shfl_sync(ptx::kFullMask, own, kWarpSize / 2), first_row) - first_row, end - begin);
    const i64 first_entry = lesser(entries.begin + greater<i64>(begin - first_row, 0), entries.end);
    return {first_row, static_cast<u32>(rows), first_entry, lesser(end - begin - rows, entries.end - first_entry)};
  }
};

// Where a row begins, counted from `entry`, and clamped to between 0 and `most`.
__device__ __forceinline__ int offset_from(const sparse::Pattern& pattern, u32 row, i64 entry, int most) {
  const u64 offset =
      static_cast<u64>(load_index(pattern.offsets, pattern.wide_offsets, row)) - (pattern.entries.first + entry);
  return static_cast<i64>(offset) < 0 ? 0 : static_cast<int>(lesser<u64>(offset, most));
}

}  // namespace kernlet::kernels
