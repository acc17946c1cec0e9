// Faults in data, on their way to the call's report.
#pragma once

#include "plugins/kernels/tile.hpp"

namespace kernlet::kernels {

// Keeps the fault with the lowest index, whichever thread comes first. The status is a lock meanwhile, so that the
// cause goes with the position.
__device__ __noinline__ inline void report_fault(Report* report, Report::Cause cause, i64 index) {
  constexpr int kLocked = -1;
  volatile Report& shared = *report;
  const u64 position = index + 1;
  const auto is_first = [&] {
    const u64 seen = shared.position;
    return seen == 0 || position < seen;
  };
  for (bool done = false; !done && is_first();) {
    if (atomicExch(&report->status, kLocked) == kLocked) continue;
    __threadfence();
    if (is_first()) {
      shared.cause = cause;
      shared.position = position;
    }
    __threadfence();
    atomicExch(&report->status, Report::kBadData);
    done = true;
  }
}

}  // namespace kernlet::kernels
