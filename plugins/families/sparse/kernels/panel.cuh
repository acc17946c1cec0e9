// What the tiled products share: the places of 2:4, the order of the tiles, and the way out for a warp's sums.
#pragma once

#include "plugins/families/sparse/kernels/output.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels {

struct TileIndex {
  u32 row;
  u32 column;

  // Units go down a few tiles of rows and then across, so that those which run together share what they read.
  __device__ __forceinline__ TileIndex(const PanelArguments& a, u32 unit) {
    constexpr u32 kBand = 8;
    const u32 first = unit / (kBand * a.column_tiles) * kBand;
    const u32 inside = unit - first * a.column_tiles;
    const u32 height = lesser(kBand, a.row_tiles - first);
    row = first + inside % height;
    column = inside / height;
  }
};

// A lane's places for the two sparse products of a step. Floats use the same word for both, taken from different lanes.
// For bytes a lane needs 32 columns of one row, which are the halves of two words. Faulty places are replaced.
template <class B>
__device__ __forceinline__ uint2 load_places(const u32* words, bool& are_sound) {
  const int lane = ptx::lane_index();
  const auto checked = [&](u32 word) {
    const bool is_rising = sparse::two_of_four::is_rising(word);
    are_sound &= is_rising;
    return is_rising ? word : sparse::two_of_four::kFirstTwo;
  };
  if constexpr (!sparse::is_integer(B::kDtype)) {
    const u32 both = checked(words[lane]);
    return {both, both};
  }
  const auto halves = [&](int turn) {
    const uint2 pair = reinterpret_cast<const uint2*>(words + turn * kWarpSize)[lane / 2];
    return checked(__byte_perm(pair.x, pair.y, lane % 2 == 0 ? 0x5410 : 0x7632));
  };
  return {halves(0), halves(1)};
}

// Once a warp has met faulty places, it looks for them among those of the 16 rows from `row` on, and poisons what it
// has written of their rows.
__device__ __forceinline__ void find_faulty_places(const PanelArguments& a, int row, int column, int columns,
                                                   sparse::Fault& fault) {
  const int own_row = row + ptx::lane_index() / 4;
  bool is_spoiled = false;
#pragma unroll 1
  for (int first = 0; first < a.slots && own_row < a.a.count; first += kWarpSize) {
    const i64 word = row / kMmaRows * a.slots + first + ptx::lane_index();
    if (sparse::two_of_four::is_rising(a.places[word])) continue;
    fault.note(sparse::kBadIndex, a.first_word + word);
    is_spoiled = true;
  }
  __syncwarp();
#pragma unroll 1
  for (int spoiled = own_row; is_spoiled && spoiled < min(row + kMmaRows, a.a.count); spoiled += 8)
    sparse::poison_row(a.c.to, 0, spoiled, {column, min(column + columns, a.b.count)});
}

// Where there is no edge and no scale, sums go straight from the fragments. Neighbours trade to hold four in a row.
template <class Arch, class T, int kColumns, class SumAt>
__device__ __forceinline__ void write_unscaled(const sparse::Matrices& c, int row, int column, const SumAt& sum_of) {
  const int t = ptx::lane_index() % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    T* line = reinterpret_cast<T*>(c.line(0, row + ptx::lane_index() / 4 + 8 * half)) + column;
#pragma unroll
    for (int first = 0; first < kColumns; first += 16) {
      const int i = first / 2 + 2 * half;
      Run<decltype(sum_of(0)), 4> run{{sum_of(i), sum_of(i + 1), sum_of(i + 4), sum_of(i + 5)}};
      trade(run.values[0], run.values[2], 1);
      trade(run.values[1], run.values[3], 1);
      store_run<Arch>(line + first + t / 2 * 4 + t % 2 * 8, run, [](int) { return 1.0F; });
    }
  }
}

// An expanded panel's zeros spread a NaN or an infinity of b to rows that store nothing for it. Their bands are done
// again.
template <int kColumns, class SumAt>
__device__ __forceinline__ void mark_unless_finite(const PanelArguments& a, int own_row, const SumAt& sum_of) {
  float zeros[] = {0, 0};
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) zeros[i / 2 % 2] = fmaf(sum_of(i), 0, zeros[i / 2 % 2]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row + 8 * half;
    if (!is_finite(zeros[half]) && row < a.a.count) a.marks[row >> a.vector_shift] = 1;
  }
}

// Writes 16 rows by kColumns. `sum_of` gives the fragments' elements: four for each eight columns.
template <class Arch, class B, int kColumns, class Sum, int kWidth, class SumAt>
__device__ __forceinline__ void write_fragments(const PanelArguments& a, Patch<Sum, kMmaRows, kWidth>& patch, int row,
                                                int column, const SumAt& sum_of, sparse::Fault& fault) {
  const int g = ptx::lane_index() / 4;
  const int pair = ptx::lane_index() % 4 * 2;
  if constexpr (!sparse::kIsExact<Sum>) {
    if (a.marks != nullptr) mark_unless_finite<kColumns>(a, row + g, sum_of);
  }
  if (a.c.has_aligned_rows() && !a.c.is_scaled() && row + kMmaRows <= a.a.count && column + kColumns <= a.b.count) {
    if constexpr (sparse::kIsExact<Sum>) {
      if (a.c.to.dtype == sparse::kI32) return write_unscaled<Arch, int, kColumns>(a.c.to, row, column, sum_of);
    } else {
      if (a.c.to.dtype == F32::kDtype) return write_unscaled<Arch, F32, kColumns>(a.c.to, row, column, sum_of);
      if (a.c.to.dtype == B::kDtype) return write_unscaled<Arch, B, kColumns>(a.c.to, row, column, sum_of);
    }
  }
#pragma unroll 1
  for (int first = 0; first < min(kColumns, a.b.count - column) && row < a.a.count; first += kWidth) {
#pragma unroll
    for (int own = 0; own < kColumns; own += kWidth) {
      if (own != first) continue;
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        const Run<Sum, 2> sums{{sum_of(own / 2 + i), sum_of(own / 2 + i + 1)}};
        const int line = g + i % 4 * 4;
        if (a.c.to.by_columns) {
          patch.at(true, line, i / 4 * 8 + pair) = sums.values[0];
          patch.at(true, line, i / 4 * 8 + pair + 1) = sums.values[1];
        } else {
          reinterpret_cast<Run<Sum, 2>&>(patch.at(false, line, i / 4 * 8 + pair)) = sums;
        }
      }
    }
    write_patch<Arch>(patch, a.c,
                      {0, row, column + first, min(kMmaRows, a.a.count - row), min(kWidth, a.b.count - column - first)},
                      fault);
  }
}

}  // namespace kernlet::kernels
