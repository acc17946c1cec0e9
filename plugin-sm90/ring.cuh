// Rings of stages in shared memory, which some warps fill and others empty.
#pragma once

#include "plugin-sm90/ptx/barrier.cuh"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

// A thread for each stage.
template <int kTurns, int kStages>
__device__ __forceinline__ void init_pipelines(PipelineBarriers<kStages> (&rings)[kTurns], u32 thread, u32 fillers,
                                               u32 users) {
  if (thread >= kTurns * kStages) return;
  ptx::mbarrier_init(rings[thread / kStages].full[thread % kStages], fillers);
  ptx::mbarrier_init(rings[thread / kStages].empty[thread % kStages], users);
  ptx::fence_mbarrier_init();
}

// A place in a ring.
template <int kStages>
struct PipelineState {
  int stage = 0;
  u32 parity = 0;

  template <class Barriers>
  __device__ __forceinline__ void producer_acquire(Barriers& ring) const {
    ptx::mbarrier_try_wait(ring.empty[stage], parity ^ 1);
  }
  template <class Barriers>
  __device__ __forceinline__ void consumer_wait(Barriers& ring) const {
    ptx::mbarrier_try_wait(ring.full[stage], parity);
  }

  __device__ __forceinline__ void advance(bool may_wrap = true) {
    if (++stage < kStages || !may_wrap) return;
    stage = 0;
    parity ^= 1;
  }
};

}  // namespace kernlet::kernels
