// The epilogue of the kernels that write SDDMM's values. An octet is eight entries, g is lane / 4, and t is lane % 4.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"

namespace kernlet::kernels {

// Stores a warp's accumulators for the entries from `first` on. A lane has entry g of each octet, and rows 2t and
// 2t + 1 of its vector.
template <class Arch, class Acc, int kOctets>
__device__ __forceinline__ void sddmm_epilogue(const sparse::Product& p, const WarpTask& task, i64 first,
                                               const int (&columns)[kOctets],
                                               const AlignedArray<Acc, 2> (&acc)[kOctets], sparse::Fault& fault) {
  const int inside = ptx::lane_index() % 4 * 2;
  const i64 row = (task.band << p.pattern.vector_shift) + inside;
  const auto entry_of = [&](int octet) { return first + 8 * octet + ptx::lane_index() / 4; };
  if (inside + 2 <= p.pattern.rows_in(task.band)) {
    with_output_type<Acc>(p.c.to.dtype, [&]<class T>(T) {
      const float of_rows[] = {p.c.row_factor(task.batch, row), p.c.row_factor(task.batch, row + 1)};
      float of_columns[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        of_columns[octet] = columns[octet] >= 0 ? p.c.column_scales.at(task.batch, columns[octet]) : 0;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (columns[octet] < 0) continue;
        const int overflowed =
            store_array<Arch>(reinterpret_cast<T*>(p.c.to.line(task.batch, entry_of(octet))) + inside, acc[octet],
                              [&](int i) { return of_rows[i] * of_columns[octet]; });
        if (overflowed >= 0) p.c.note_overflow(task.batch, {entry_of(octet), inside + overflowed}, fault);
      }
    });
    return;
  }
  // The lane has fewer than two rows, at the matrix's edge or in vectors of one.
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll 1
    for (int i = 0; columns[octet] >= 0 && i < min(2, p.pattern.vector_length() - inside); ++i)
      p.write_sampled(task.batch, row + i, columns[octet], entry_of(octet),
                      i == 0 ? acc[octet].values[0] : acc[octet].values[1], fault);
  }
}

// This is out of line and finds its task again, so that it takes no registers from the mainloop.
__device__ __noinline__ inline void poison_samples(const SparseArguments& a) {
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, static_cast<int>(blockDim.x / kWarpSize));
  sparse::poison_entries(p.pattern, task.band, p.c.to, task.batch, false, ptx::lane_index(), kWarpSize);
}

}  // namespace kernlet::kernels
