// Faults in data, on their way to the call's report.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

// The report may be in pinned host memory, where spinning on it would be slow. So the lock is the module's own.
static __device__ int report_lock = 0;

// Keeps the fault with the lowest index, whichever thread comes first. The status comes last, so a host that sees it
// can read the rest. It is set only if it is clear, so a fault that kl_report_take has taken is not raised again.
__device__ __noinline__ inline void keep_first_fault(Report* report, Report::Cause cause, i64 index) {
  volatile Report& shared = *report;
  const u64 position = index + 1;
  const auto is_first = [&] {
    const u64 seen = shared.position;
    return seen == 0 || position < seen;
  };
  for (bool done = false; !done && is_first();) {
    if (atomicExch(&report_lock, 1) != 0) continue;
    __threadfence_system();
    if (is_first()) {
      shared.cause = cause;
      shared.position = position;
      __threadfence_system();
      if (shared.status == 0) shared.status = Report::kBadData;
    }
    __threadfence_system();
    atomicExch(&report_lock, 0);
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
