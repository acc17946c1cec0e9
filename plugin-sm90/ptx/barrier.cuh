// Barriers in shared memory, and among the blocks of a cluster.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::ptx {

// A phase of such a barrier ends when all have arrived and the expected bytes have landed.
__device__ __forceinline__ void init_barrier(u64& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Makes them visible to the copy engine and to the cluster.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive_expecting(u64& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// At the same barrier in the cluster's block of this rank.
template <int kCluster>
__device__ __forceinline__ void arrive(u64& barrier, u32 rank) {
  if constexpr (kCluster == 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
  } else {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; "
        "}" ::"r"(shared_address(&barrier)),
        "r"(rank)
        : "memory");
  }
}

// Until the phase of this parity has ended. A new barrier's phase 1 counts as ended.
__device__ __forceinline__ void wait_for_phase(u64& barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                   shared_address(&barrier)),
               "r"(parity)
               : "memory");
}

template <int kCluster>
__device__ __forceinline__ void sync_cluster() {
  if constexpr (kCluster == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

// Among the 128 threads of a warpgroup.
__device__ __forceinline__ void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

}  // namespace kernlet::ptx
