// Cluster barriers and distributed shared memory.
#pragma once

#include "plugins/kernels/ptx/mbarrier.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::ptx {

// Arrives, and keeps the phase from completing until this thread's earlier cp.async copies have completed.
__device__ __forceinline__ void cp_async_mbarrier_arrive(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(cvta_to_shared(&barrier)) : "memory");
  mbarrier_arrive(barrier);
}

// The address of the same shared variable in the cluster's block of this rank.
__device__ __forceinline__ u32 mapa(const void* shared, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(cvta_to_shared(shared)), "r"(rank));
  return address;
}

// Arrives at an mbarrier of any block of the cluster. `barrier` comes from mapa.
__device__ __forceinline__ void mbarrier_arrive_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ float4 ld_shared_cluster_v4(u32 address) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(address));
  return values;
}

// A barrier for all threads of the cluster that have not exited. It orders their writes.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// cluster_sync without the ordering of writes.
__device__ __forceinline__ void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A block that was launched alone is its own cluster.
__device__ __forceinline__ u32 cluster_id() {
  u32 index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ u32 cluster_ctarank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

}  // namespace kernlet::ptx
