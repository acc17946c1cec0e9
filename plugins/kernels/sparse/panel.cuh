// What the tiled products share: the places of 2:4, the order of the tiles, and the way out for a warp's sums.
#pragma once

#include "plugins/kernels/sparse/output.cuh"
#include "plugins/kernels/sparse/planes.cuh"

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

// A lane's places for the two sparse products of a step, for 16 rows from `row` on. Floats use the same word for both,
// taken from different lanes. For bytes a lane needs 32 columns of one row, which are the halves of two words.
template <class B>
__device__ __forceinline__ uint2 load_places(const PanelArguments& a, const u32* words, int row, int step,
                                             sparse::Fault& fault) {
  constexpr int kCount = sparse::is_integer(B::kDtype) ? 2 : 1;
  const int lane = ptx::lane_index();
  u32 own[2];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    own[i] = words[i * kWarpSize + lane];
    if (!sparse::two_of_four::is_rising(own[i])) {
      if (row + lane / 4 < a.a.count)
        fault.note(sparse::kBadIndex,
                   a.first_word + row / kSlabRows * a.slots + (i64{step} * kCount + i) * kWarpSize + lane);
      own[i] = sparse::two_of_four::kFirstTwo;
    }
    if constexpr (kCount == 2)
      own[i] = __byte_perm(own[i], __shfl_xor_sync(ptx::kAllLanes, own[i], 1), lane % 2 == 0 ? 0x5410 : 0x3276);
  }
  return {own[0], own[kCount - 1]};
}

// Writes 16 rows by kColumns. `sum_of` gives the fragments' elements: four for each eight columns.
template <class Arch, int kColumns, class Sum, int kWidth, class SumAt>
__device__ __forceinline__ void write_fragments(const PanelArguments& a, Patch<Sum, kSlabRows, kWidth>& patch, int row,
                                                int column, const SumAt& sum_of, sparse::Fault& fault) {
  const int g = ptx::lane_index() / 4;
  const int pair = ptx::lane_index() % 4 * 2;
  if constexpr (!sparse::kIsExact<Sum>) {
    if (a.marks != nullptr) {
      float zeros[] = {0, 0};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) zeros[i / 2 % 2] = fmaf(sum_of(i), 0, zeros[i / 2 % 2]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!is_finite(zeros[half]) && row + g + 8 * half < a.a.count)
          a.marks[(row + g + 8 * half) >> a.vector_shift] = 1;
      }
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
    write_patch<Arch>(
        patch, a.c, {0, row, column + first, min(kSlabRows, a.a.count - row), min(kWidth, a.b.count - column - first)},
        fault);
  }
}

}  // namespace kernlet::kernels
