// TMA (cp.async.bulk.tensor) and stmatrix. TMA copies a box, the rectangle whose size a tensor map gives. Outside the
// matrix it reads zeros and writes nothing.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::ptx {

__device__ __forceinline__ void prefetch_tensormap(const kernels::TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box starts. A tensor map describes a stack of matrices.
struct TmaCoordinates {
  int matrix;
  int row;
  int column;
};

__device__ __forceinline__ void tma_load(void* to, const kernels::TensorMap& map, const TmaCoordinates& at,
                                         u64& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(cvta_to_shared(to)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(cvta_to_shared(&barrier))
      : "memory");
}

// A box that is read only once gets the L2 hint evict_first. Other boxes get no hint, since evict_normal is slower.
__device__ __forceinline__ void tma_load(void* to, const kernels::TensorMap& map, const TmaCoordinates& at,
                                         u64& barrier, bool is_read_once) {
  if (!is_read_once) return tma_load(to, map, at, barrier);
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(cvta_to_shared(to)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(cvta_to_shared(&barrier))
      : "memory");
}

// Loads a box to the same address in both blocks of the cluster (mask 3), and counts its bytes on each one's mbarrier.
__device__ __forceinline__ void tma_load_multicast(void* to, const kernels::TensorMap& map, const TmaCoordinates& at,
                                                   u64& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(cvta_to_shared(to)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(cvta_to_shared(&barrier)), "h"(u16{3})
      : "memory");
}

// Makes this thread's writes to shared memory visible to TMA. Every writer of a box must fence, and then pass a
// barrier, before tma_store.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts to store a box, as a bulk group of its own.
__device__ __forceinline__ void tma_store(const kernels::TensorMap& map, int row, int column, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, 0}], [%3]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(column), "r"(row), "r"(cvta_to_shared(from))
      : "memory");
}

// Waits until all but the latest kPending of this thread's stores have read their shared memory.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Stores four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void stmatrix_x4(void* to, const uint4& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(cvta_to_shared(to)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// stmatrix_x4 with each matrix transposed, so that a lane gives the address of a column.
__device__ __forceinline__ void stmatrix_x4_trans(void* to, const uint4& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(cvta_to_shared(to)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace kernlet::ptx
