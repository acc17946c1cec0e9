// Writes map8's table: the one given, once checked, or else the dynamic map. It is one block.
#pragma once

#include "core/formats/map8.hpp"
#include "plugins/kernels/quantize/arguments.hpp"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels::set_table {

using Arguments = ReduceArguments;

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() == Map8::kTableSize, "a thread for each entry");
  const int code = threadIdx.x;
  const auto* given = static_cast<const float*>(a.x);
  static_cast<float*>(a.result)[code] = given != nullptr ? given[code] : Map8::dynamic_level(code);
  if (given != nullptr && !Map8::is_in_order(given, code)) report_fault(a.report, Report::kBadTable, code);
}

}  // namespace kernlet::kernels::set_table
