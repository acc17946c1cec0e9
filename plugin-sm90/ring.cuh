// Rings of stages in shared memory, which some warps fill and others empty.
#pragma once

#include "plugin-sm90/ptx/barrier.cuh"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"

namespace kernlet::kernels {

// A thread for each stage.
template <int kTurns, int kStages>
__device__ __forceinline__ void init_rings(RingBarriers<kStages> (&rings)[kTurns], u32 thread, u32 fillers, u32 users) {
  if (thread >= kTurns * kStages) return;
  ptx::init_barrier(rings[thread / kStages].filled[thread % kStages], fillers);
  ptx::init_barrier(rings[thread / kStages].emptied[thread % kStages], users);
  ptx::publish_barriers();
}

// A place in a ring.
template <int kStages>
struct Cursor {
  int stage = 0;
  u32 parity = 0;

  template <class Barriers>
  __device__ __forceinline__ void wait_until_empty(Barriers& ring) const {
    ptx::wait_for_phase(ring.emptied[stage], parity ^ 1);
  }
  template <class Barriers>
  __device__ __forceinline__ void wait_until_filled(Barriers& ring) const {
    ptx::wait_for_phase(ring.filled[stage], parity);
  }

  __device__ __forceinline__ void advance(bool may_wrap = true) {
    if (++stage < kStages || !may_wrap) return;
    stage = 0;
    parity ^= 1;
  }
};

}  // namespace kernlet::kernels
