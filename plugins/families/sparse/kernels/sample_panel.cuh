// Picks SDDMM's values out of a dense product. That is passed as b, with a line of 32-bit results for each column.
#pragma once

#include "plugins/families/sparse/kernels/sddmm_epilogue.cuh"

namespace kernlet::kernels::sample_panel {

using Arguments = SparseArguments;

template <class Arch, class Acc>
__device__ __forceinline__ void sample(const sparse::Product& p, const WarpTask& task, const sparse::Span& span,
                                       sparse::Fault& fault) {
  constexpr int kOctets = kWarpSize / 8;
  const int lane = ptx::lane_index();
  const i64 row = (task.band << p.pattern.vector_shift) + lane % 4 * 2;
  const int rows = p.pattern.rows_in(task.band) - lane % 4 * 2;
  for_each_entry_group<kWarpSize>(p.pattern, span, fault, [&](i64 first, int own_column) {
    int columns[kOctets];
    AlignedArray<Acc, 2> pairs[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      columns[octet] = __shfl_sync(ptx::kFullMask, own_column, 8 * octet + lane / 4);
      const Acc* acc = reinterpret_cast<const Acc*>(p.b.line(0, columns[octet])) + row;
#pragma unroll
      for (int i = 0; i < 2; ++i) pairs[octet].values[i] = columns[octet] >= 0 && i < rows ? acc[i] : 0;
    }
    sddmm_epilogue<Arch>(p, task, first, columns, pairs, fault);
  });
}

template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  if (!task.begin<Arch>(p.pattern)) return;
  sparse::Fault fault;
  const sparse::Span span = part_of(p.pattern.vectors_of(task.band, fault), task.part, a.parts, kWarpSize);
  if (p.b.dtype == sparse::kI32) {
    sample<Arch, int>(p, task, span, fault);
  } else {
    sample<Arch, float>(p, task, span, fault);
  }
  report_and_poison(a.report, fault, [&] { poison_samples(a); });
}

}  // namespace kernlet::kernels::sample_panel
