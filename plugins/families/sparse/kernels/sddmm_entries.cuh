// SDDMM on CSR. The blocks take equal runs of the entries, so long rows cost no more than short ones.
//
// A group of 8 or 32 lanes computes eight entries together, side by side along K. Lanes i, i + 8 and so on find the row
// and the column of its i-th entry. join_runs checks the offsets afterwards.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::sddmm_entries {

using Arguments = MergeArguments;

// Returns the product for the lane's own entry. A column of -1 skips it.
template <class T, CsrTile kTile>
__device__ __forceinline__ CsrAccumulator<T> multiply_entries(const sparse::Product& p, u32 batch, int lanes, int row,
                                                              int column) {
  using Columns = LaneColumns<T, kTile>;
  constexpr int kTogether = kGroupLanes / 2;
  const int first_k = (ptx::lane_index() & (lanes - 1)) * Columns::kCount;
  const int step = lanes * Columns::kCount;
  const auto step_bytes = [&](const sparse::Matrices& of) {
    return step * (kTile.chunks == 0 && of.by_columns ? of.pitch : i64{sizeof(T)});
  };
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
    Columns a(p.a, batch, first_k, p.length);
    Columns b(p.b, batch, first_k, p.length);
    const auto add_steps = [&]<int kRows>() {
#pragma unroll 1
      for (int k = first_k; k < static_cast<int>(p.length); k += step) {
        typename Columns::Values left[kRows];
        typename Columns::Values right[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) right[i] = b.load_or_zero(columns[i]);
#pragma unroll
        for (int i = 0; i < kRows; ++i) left[i] = a.load(rows[i]);
#pragma unroll
        for (int i = 0; i < kTogether * Columns::kCount; ++i) {
          CsrAccumulator<T>& sum = sums[first + i % kTogether];
          sum = fused_multiply_add(widened(left[i % kTogether % kRows].values[i / kTogether]),
                                   widened(right[i % kTogether].values[i / kTogether]), sum);
        }
        a.advance(step_bytes(p.a));
        b.advance(step_bytes(p.b));
      }
    };
    if (kTile.chunks > 0 && __all_sync(ptx::kFullMask, rows[0] == rows[kTogether - 1]) != 0) {
      add_steps.template operator()<1>();
    } else {
      add_steps.template operator()<kTogether>();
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
#pragma unroll 1
  for (int distance = kGroupLanes; distance < lanes; distance *= 2)
    sums[0] += __shfl_xor_sync(ptx::kFullMask, sums[0], distance);
  return sums[0];
}

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ int bounding_rows[2];
  const sparse::Product& p = a.product;
  const sparse::Pattern& pattern = p.pattern;
  const u32 batch = blockIdx.x / a.runs;
  ptx::griddep_wait<Arch>();
  const sparse::Span all = entries_of_piece(pattern);
  const i64 each = a.run_items != 0 ? a.run_items : divide_up<i64>(all.end - all.begin, a.runs);
  const i64 begin = all.begin + (blockIdx.x - batch * a.runs) * each;
  const i64 end = lesser(begin + each, all.end);
  if (begin >= end) return;

  // The rows of the run's first and last entries.
  if (ptx::warp_index() == 0) {
    const i64 entry = ptx::lane_index() < kWarpSize / 2 ? begin : end - 1;
    const u32 after =
        first_row_from(pattern, static_cast<u32>(pattern.rows.count), 0, pattern.entries.first + entry + 1);
    if (threadIdx.x % (kWarpSize / 2) == 0)
      bounding_rows[threadIdx.x / (kWarpSize / 2)] = max(static_cast<int>(after) - 1, 0);
  }
  __syncthreads();

  sparse::Fault fault;
  const int lanes = 1 << a.group_shift;
  const int own = (threadIdx.x >> a.group_shift) * kGroupLanes + threadIdx.x % kGroupLanes;
  int row = bounding_rows[0];
#pragma unroll 1
  for (i64 entry = begin + own; entry - own < end; entry += (kTile.threads() >> a.group_shift) * kGroupLanes) {
    const auto index = PrefetchedIndex::load(pattern, PrefetchedIndex::words_of(pattern, entry), entry < end);
    for (int last = bounding_rows[1]; row < last;) {
      const int middle = row + (last - row) / 2;
      if (load_index(pattern.offsets, pattern.wide_offsets, middle + 1) <= pattern.entries.first + entry) {
        row = middle + 1;
      } else {
        last = middle;
      }
    }
    const int column = index.column(pattern, entry, entry < end, fault);
    if (__any_sync(ptx::kFullMask, column != sparse::Pattern::kElsewhere) == 0) continue;
    const auto sum = multiply_entries<T, kTile>(p, batch, lanes, row, column);
    if (column != sparse::Pattern::kElsewhere && (threadIdx.x & (lanes - 1)) < kGroupLanes)
      p.c.write(batch, row, max(column, 0), {entry, 0}, column >= 0 ? sum : not_a_number(), fault);
  }
  report_if_any(a.report, fault);
}

}  // namespace kernlet::kernels::sddmm_entries
