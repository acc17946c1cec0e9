// Writes map8's table, in one thread block: the caller's, once checked, or else the dynamic map. A faulty table
// becomes all NaN.
#pragma once

#include "core/formats/map8.hpp"
#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels::set_table {

using Arguments = ReduceArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() == Map8::kTableSize, "a thread for each entry");
  const int code = threadIdx.x;
  const auto* given = static_cast<const float*>(a.x);
  const float level = given != nullptr ? given[code] : Map8::dynamic_level(code);
  const bool is_faulty = given != nullptr && !Map8::is_in_order(given, code);
  if (is_faulty) report_fault(a.report, Report::kBadTable, code);
  static_cast<float*>(a.result)[code] = __syncthreads_or(is_faulty) != 0 ? float_from_bits(kNanBits) : level;
}

}  // namespace kernlet::kernels::set_table
