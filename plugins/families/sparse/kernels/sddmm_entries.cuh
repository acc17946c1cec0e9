// SDDMM on CSR. The blocks take equal runs of the entries, so long rows cost no more than short ones.
//
// A lane finds the row and the column of one entry. Each group of eight lanes then computes its eight products
// together, with the lanes side by side along K. join_runs checks the offsets afterwards.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::sddmm_entries {

using Arguments = MergeArguments;

// Returns the product for the lane's own entry. A column of -1 skips it.
template <class T, CsrTile kTile>
__device__ __forceinline__ CsrAccumulator<T> multiply_entries(const sparse::Product& p, u32 batch, int row, int column) {
  using Columns = LaneColumns<T, kTile>;
  constexpr int kTogether = kGroupLanes / 2;
  const int lane = ptx::lane_index() % kGroupLanes;
  CsrAccumulator<T> sums[kGroupLanes] = {};
#pragma unroll
  for (int first = 0; first < kGroupLanes; first += kTogether) {
    int rows[kTogether];
    int columns[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      rows[i] = __shfl_sync(ptx::kFullMask, row, first + i, kGroupLanes);
      columns[i] = __shfl_sync(ptx::kFullMask, column, first + i, kGroupLanes);
    }
    const bool is_one_row = rows[0] == rows[kTogether - 1];
#pragma unroll 1
    for (i64 k = lane * Columns::kCount; k < p.length; k += kGroupLanes * Columns::kCount) {
      const Columns a(p.a, batch, k, p.length);
      const Columns b(p.b, batch, k, p.length);
      typename Columns::Values left[kTogether];
      typename Columns::Values right[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        right[i] = b.load(columns[i]);
        left[i] = a.load(i > 0 && is_one_row ? -1 : rows[i]);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const auto own = is_one_row ? left[0] : left[i];
#pragma unroll
        for (int j = 0; j < Columns::kCount; ++j)
          sums[first + i] = fused_multiply_add(widened(own.values[j]), widened(right[i].values[j]), sums[first + i]);
      }
    }
  }

  // In each step a lane gives away half of its sums, and gets its partner's part of the others.
#pragma unroll
  for (int half = kGroupLanes / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) {
      exchange_with_lane(sums[i], sums[i + half], half);
      sums[i] += sums[i + half];
    }
  }
  return sums[0];
}

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ int bounding_rows[2];
  const sparse::Product& p = a.product;
  const sparse::Pattern& pattern = p.pattern;
  const u32 batch = blockIdx.x / a.runs;
  ptx::griddep_wait<Arch>();
  const sparse::Span span = part_of(entries_of_piece(pattern), blockIdx.x - batch * a.runs, a.runs, kWarpSize);
  if (span.begin >= span.end) return;

  if (const int warp = ptx::warp_index(); warp < 2) {
    const i64 entry = warp == 0 ? span.begin : span.end - 1;
    const i64 row = partition_point(pattern.rows.count - 1, [&](i64 at) { return clamped_offset(pattern, at + 1) <= entry; });
    if (ptx::lane_index() == 0) bounding_rows[warp] = static_cast<int>(row);
  }
  __syncthreads();

  sparse::Fault fault;
  int row = bounding_rows[0];
#pragma unroll 1
  for (i64 entry = span.begin + threadIdx.x; entry - ptx::lane_index() < span.end; entry += kTile.threads()) {
    const bool exists = entry < span.end;
    const auto index = PrefetchedIndex::load(pattern, PrefetchedIndex::words_of(pattern, entry), exists);
    for (int last = bounding_rows[1]; row < last;) {
      const int middle = row + (last - row) / 2;
      if (clamped_offset(pattern, middle + 1) <= entry) {
        row = middle + 1;
      } else {
        last = middle;
      }
    }
    const int column = index.column(pattern, entry, exists, fault);
    if (__any_sync(ptx::kFullMask, column != sparse::Pattern::kElsewhere) == 0) continue;
    const auto sum = multiply_entries<T, kTile>(p, batch, row, column);
    if (column != sparse::Pattern::kElsewhere)
      p.c.write(batch, row, max(column, 0), {entry, 0}, column >= 0 ? sum : not_a_number(), fault);
  }
  report_if_any(a.report, fault);
}

}  // namespace kernlet::kernels::sddmm_entries
