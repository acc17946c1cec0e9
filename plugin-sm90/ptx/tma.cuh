// The copy engine, which moves boxes of a matrix. It reads zeros outside the matrix, and writes nothing there.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::ptx {

__device__ __forceinline__ void prefetch_tensormap(const kernels::TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box starts. A map describes a stack of matrices.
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

// A box that is read only once is the first to leave the L2 cache. The others get no hint: the normal one is slower.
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

// To the same place in both blocks of the cluster, counting its bytes on each one's barrier.
__device__ __forceinline__ void tma_load_multicast(void* to, const kernels::TensorMap& map, const TmaCoordinates& at,
                                                   u64& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(cvta_to_shared(to)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(cvta_to_shared(&barrier)), "h"(u16{3})
      : "memory");
}

// Each thread that wrote the box does this, and then passes a barrier, before the box is stored.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void tma_store(const kernels::TensorMap& map, int row, int column, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, 0}], [%3]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(column), "r"(row), "r"(cvta_to_shared(from))
      : "memory");
}

// Until all but the latest kPending of this thread's stores have read their boxes.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Four matrices of 8 by 8 values. Lane l names where row l % 8 of matrix l / 8 goes.
__device__ __forceinline__ void stmatrix_x4(void* to, const uint4& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(cvta_to_shared(to)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// The same, transposed, so that it names a column.
__device__ __forceinline__ void stmatrix_x4_trans(void* to, const uint4& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(cvta_to_shared(to)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace kernlet::ptx
