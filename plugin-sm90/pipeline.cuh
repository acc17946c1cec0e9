// A producer-consumer pipeline: a circular buffer of stages in shared memory, with two mbarriers for each stage.
// Producers wait on `empty` and arrive on `full`. Consumers wait on `full` and arrive on `empty`.
#pragma once

#include "plugin-sm90/ptx/barrier.cuh"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

// Each of the first kPipelines * kStages threads initializes one stage. The counts are the arrivals for a phase.
template <int kPipelines, int kStages>
__device__ __forceinline__ void init_pipelines(PipelineBarriers<kStages> (&pipelines)[kPipelines], u32 thread,
                                               u32 producers, u32 consumers) {
  if (thread >= kPipelines * kStages) return;
  ptx::mbarrier_init(pipelines[thread / kStages].full[thread % kStages], producers);
  ptx::mbarrier_init(pipelines[thread / kStages].empty[thread % kStages], consumers);
  ptx::fence_mbarrier_init();
}

// A producer's or consumer's position in a pipeline. The parity flips at each wrap. A producer waits for the opposite
// parity, so that it finds every stage empty on its first pass.
template <int kStages>
struct PipelineState {
  int stage = 0;
  u32 parity = 0;

  template <class Barriers>
  __device__ __forceinline__ void producer_acquire(Barriers& pipeline) const {
    ptx::mbarrier_try_wait(pipeline.empty[stage], parity ^ 1);
  }
  template <class Barriers>
  __device__ __forceinline__ void consumer_wait(Barriers& pipeline) const {
    ptx::mbarrier_try_wait(pipeline.full[stage], parity);
  }

  // A caller that knows that the last stage is not reached saves the test with `may_wrap`.
  __device__ __forceinline__ void advance(bool may_wrap = true) {
    if (++stage < kStages || !may_wrap) return;
    stage = 0;
    parity ^= 1;
  }
};

}  // namespace kernlet::kernels
