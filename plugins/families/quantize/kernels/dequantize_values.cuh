// Decodes a value for each thread. It takes the reordered tensors that dequantize_reordered cannot.
#pragma once

#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels::dequantize_values {

using Arguments = DequantizeArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const i64 index = static_cast<i64>(blockIdx.x) * kTile.threads() + threadIdx.x;
  const i64 row = index / a.columns;
  const i64 column = a.first_column + index - row * a.columns;
  if (row >= a.rows.count) return;
  const i64 stored = a.q.part<int>(kColumnOrder)[column];
  const bool is_in_range = stored >= 0 && stored < a.q.columns;
  if (!is_in_range && row == 0) report_fault(a.report, Report::kBadOrder, column);
  const i64 source = a.rows.source(row, a.q.rows);
  if (source == RowSelection::kElsewhere) return;
  if (source == RowSelection::kOutOfRange && column == 0) report_fault(a.report, Report::kBadIndex, a.origin + row);
  store_float(a.y, a.y_dtype, row * a.y_stride + column - a.first_column,
              is_in_range && source >= 0 ? Format::value_at(a.q, source, stored) : float_from_bits(kNanBits));
}

}  // namespace kernlet::kernels::dequantize_values
