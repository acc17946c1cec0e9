// What the tiled products share: the rasterization order, the 2:4 metadata and the epilogue.
#pragma once

#include "plugins/families/sparse/kernels/epilogue.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels {

struct TileIndex {
  u32 row;
  u32 column;

  // Rasterization: tiles go down kGroupRows rows and then across, so that those which run together share L2 lines.
  __device__ __forceinline__ TileIndex(const PanelArguments& a, u32 index) {
    constexpr u32 kGroupRows = 8;
    const u32 first = index / (kGroupRows * a.column_tiles) * kGroupRows;
    const u32 inside = index - first * a.column_tiles;
    const u32 height = lesser(kGroupRows, a.row_tiles - first);
    row = first + inside % height;
    column = inside / height;
  }
};

// Loads a lane's metadata for the two sparse mma of a k-tile. For floats both use one word, and the sparsity
// selector picks the lanes. For bytes a lane needs 32 columns of one row, which are halves of two words. Invalid
// metadata is undefined behaviour in the mma, so it is replaced.
template <class B>
__device__ __forceinline__ uint2 load_metadata(const u32* words, bool& is_metadata_valid) {
  const int lane = ptx::lane_index();
  const auto checked = [&](u32 word) {
    const bool is_rising = sparse::two_of_four::is_rising(word);
    is_metadata_valid &= is_rising;
    return is_rising ? word : sparse::two_of_four::kFirstTwo;
  };
  if constexpr (!sparse::is_integer(B::kDtype)) {
    const u32 both = checked(words[lane]);
    return {both, both};
  }
  const auto halves = [&](int mma) {
    const uint2 pair = reinterpret_cast<const uint2*>(words + mma * kWarpSize)[lane / 2];
    return checked(__byte_perm(pair.x, pair.y, lane % 2 == 0 ? 0x5410 : 0x7632));
  };
  return {halves(0), halves(1)};
}

// A warp that has met invalid metadata calls this. It finds the faulty words of the 16 rows from `row` on, and
// poisons what the warp has written of their rows.
__device__ __forceinline__ void find_faulty_metadata(const PanelArguments& a, int row, int column, int columns,
                                                     sparse::Fault& fault) {
  const int own_row = row + ptx::lane_index() / 4;
  bool is_spoiled = false;
#pragma unroll 1
  for (int first = 0; first < a.slots && own_row < a.a.count; first += kWarpSize) {
    const i64 word = row / kMmaRows * a.slots + first + ptx::lane_index();
    if (sparse::two_of_four::is_rising(a.metadata[word])) continue;
    fault.note(sparse::kBadIndex, a.first_metadata_word + word);
    is_spoiled = true;
  }
  __syncwarp();
#pragma unroll 1
  for (int spoiled = own_row; is_spoiled && spoiled < min(row + kMmaRows, a.a.count); spoiled += 8)
    sparse::poison_row(a.c.to, 0, spoiled, {column, min(column + columns, a.b.count)});
}

// The fast epilogue, for a whole tile without scales. It stores straight from the fragments, after neighbouring lanes
// have exchanged pairs so that each holds four values in a row.
template <class Arch, class T, int kColumns, class AccAt>
__device__ __forceinline__ void write_unscaled(const sparse::Matrices& c, int row, int column, const AccAt& acc_at) {
  const int t = ptx::lane_index() % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    T* line = reinterpret_cast<T*>(c.line(0, row + ptx::lane_index() / 4 + 8 * half)) + column;
#pragma unroll
    for (int first = 0; first < kColumns; first += 16) {
      const int i = first / 2 + 2 * half;
      AlignedArray<decltype(acc_at(0)), 4> four{{acc_at(i), acc_at(i + 1), acc_at(i + 4), acc_at(i + 5)}};
      exchange_with_lane(four.values[0], four.values[2], 1);
      exchange_with_lane(four.values[1], four.values[3], 1);
      store_array<Arch>(line + first + t / 2 * 4 + t % 2 * 8, four, [](int) { return 1.0F; });
    }
  }
}

// The fast epilogue for 16 whole rows of 16-bit floats that are stored by columns, as a layer's output is. movmatrix
// transposes the fragments, and a quad then stores a sector of one column.
template <class Arch, class T, int kColumns, class AccAt>
__device__ __forceinline__ void write_by_columns(const sparse::Output& c, int row, int column, int columns,
                                                 const AccAt& acc_at) {
  const int g = ptx::lane_index() / 4;
  const int t = ptx::lane_index() % 4;
  const float factors[] = {c.row_factor(0, row + g), c.row_factor(0, row + g + 8)};
  u8* to = c.to.line(0, column + g) + (row + t / 2 * 4 + t % 2 * 8) * sizeof(T);
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4, to += 8 * c.to.pitch) {
    const auto transposed = [&](int half) {
      return ptx::movmatrix_trans(
          ptx::cvt_rn_x2<Arch, T>(acc_at(i + 2 * half) * factors[half], acc_at(i + 2 * half + 1) * factors[half]));
    };
    uint2 four{transposed(0), transposed(1)};
    exchange_with_lane(four.x, four.y, 1);
    if (2 * i + g < columns) *reinterpret_cast<uint2*>(to) = four;
  }
}

// An expanded panel's zeros spread a NaN or an infinity of b to rows that store nothing for it. This marks their
// bands, which spmm_general then computes again.
template <int kColumns, class AccAt>
__device__ __forceinline__ void mark_unless_finite(const PanelArguments& a, int own_row, const AccAt& acc_at) {
  // 0 * x is NaN unless x is finite.
  float zeros[] = {0, 0};
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) zeros[i / 2 % 2] = fmaf(acc_at(i), 0, zeros[i / 2 % 2]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row + 8 * half;
    if (!is_finite(zeros[half]) && row < a.a.count) a.marks[row >> a.vector_shift] = 1;
  }
}

// The epilogue for 16 rows by kColumns. `acc_at` gives the accumulator fragments' elements: four for each eight
// columns.
template <class Arch, class B, int kColumns, class Acc, int kWidth, class AccAt>
__device__ __forceinline__ void panel_epilogue(const PanelArguments& a, EpilogueTile<Acc, kMmaRows, kWidth>& staging,
                                               int row, int column, const AccAt& acc_at, sparse::Fault& fault) {
  const int g = ptx::lane_index() / 4;
  const int pair = ptx::lane_index() % 4 * 2;
  if constexpr (!sparse::kIsExact<Acc>) {
    if (a.marks != nullptr) mark_unless_finite<kColumns>(a, row + g, acc_at);
  }
  const bool has_all_rows = row + kMmaRows <= a.a.count;
  if constexpr (!sparse::kIsExact<Acc>) {
    const sparse::Matrices& to = a.c.to;
    if (has_all_rows && to.by_columns && to.dtype == B::kDtype && a.c.column_scales.values == nullptr &&
        (reinterpret_cast<u64>(to.data) | to.pitch) % 8 == 0)
      return write_by_columns<Arch, B, kColumns>(a.c, row, column, a.b.count - column, acc_at);
  }
  if (has_all_rows && column + kColumns <= a.b.count && a.c.has_aligned_rows() && !a.c.is_scaled()) {
    if constexpr (sparse::kIsExact<Acc>) {
      if (a.c.to.dtype == sparse::kI32) return write_unscaled<Arch, int, kColumns>(a.c.to, row, column, acc_at);
    } else {
      if (a.c.to.dtype == F32::kDtype) return write_unscaled<Arch, F32, kColumns>(a.c.to, row, column, acc_at);
      if (a.c.to.dtype == B::kDtype) return write_unscaled<Arch, B, kColumns>(a.c.to, row, column, acc_at);
    }
  }

  // The general epilogue stages kWidth columns at a time. The unrolled loop inside keeps the register indices
  // constant.
#pragma unroll 1
  for (int first = 0; first < min(kColumns, a.b.count - column) && row < a.a.count; first += kWidth) {
#pragma unroll
    for (int own = 0; own < kColumns; own += kWidth) {
      if (own != first) continue;
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        const AlignedArray<Acc, 2> acc{{acc_at(own / 2 + i), acc_at(own / 2 + i + 1)}};
        const int line = g + i % 4 * 4;
        if (a.c.to.by_columns) {
          staging.at(true, line, i / 4 * 8 + pair) = acc.values[0];
          staging.at(true, line, i / 4 * 8 + pair + 1) = acc.values[1];
        } else {
          reinterpret_cast<AlignedArray<Acc, 2>&>(staging.at(false, line, i / 4 * 8 + pair)) = acc;
        }
      }
    }
    write_epilogue_tile<Arch>(
        staging, a.c, {0, row, column + first, min(kMmaRows, a.a.count - row), min(kWidth, a.b.count - column - first)},
        fault);
  }
}

}  // namespace kernlet::kernels
