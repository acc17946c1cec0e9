// Faults in data, on their way to the call's report.
#pragma once

#include "plugins/kernels/tile.hpp"

namespace kernlet::kernels {

// Keeps the fault with the lowest index, whichever thread comes first. The status is a lock meanwhile, so that the
// cause goes with the position.
__device__ __noinline__ inline void keep_first_fault(Report* report, Report::Cause cause, i64 index) {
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

__device__ __forceinline__ void report_fault(Report* report, Report::Cause cause, i64 index) {
#if __CUDA_ARCH__ >= 700
  keep_first_fault(report, cause, index);
#else
  // A lane that spins could starve another of its warp that holds the lock, so they take turns.
#pragma unroll 1
  for (u32 waiting = __activemask(); waiting != 0; waiting &= waiting - 1) {
    if (__ffs(waiting) - 1 == static_cast<int>(threadIdx.x % kWarpSize)) keep_first_fault(report, cause, index);
  }
#endif
}

}  // namespace kernlet::kernels
