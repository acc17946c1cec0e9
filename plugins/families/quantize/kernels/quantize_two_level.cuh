// Quantizes to a format whose scales are relative to a largest magnitude that is given, a run for each thread.
#pragma once

#include "plugins/families/quantize/kernels/input.cuh"

namespace kernlet::kernels::quantize_two_level {

using Arguments = QuantizeArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const i64 first = (static_cast<i64>(blockIdx.x) * kTile.threads() + threadIdx.x) * kRunLength;
  if (first >= a.q.count) return;
  const int length = static_cast<int>(lesser<i64>(a.q.count - first, kRunLength));
  RunValues values;
  load_values(a.x, a.x_dtype, first, length, values);
  const bool is_faulty = Extremes::of(values).exceed(Format::limit(a.q));
  Format::encode_run(a.q, first, length, values, *a.given);
  if (is_faulty) report_value(a, 0, first, length, Format::limit(a.q));
}

}  // namespace kernlet::kernels::quantize_two_level
