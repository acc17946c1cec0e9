// Field elements that a thread has asked for, and that arrive while it multiplies. They wait in shared memory. Without
// asynchronous copies, only their addresses wait.
#pragma once

#include "plugins/addons/msm/kernels/entries.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::msm {

// The quads are `stride` apart.
template <class Field>
__device__ __forceinline__ Field load_quads(const uint4* first, int stride) {
  Field value;
#pragma unroll
  for (int i = 0; i < sizeof(Field) / 16; ++i) set_quad(value, i, first[i * stride]);
  return value;
}

template <class Arch, class Field, int kSlots, int kThreads>
class Inbox {
 public:
  // As gather does.
  __device__ __forceinline__ void request_scattered(int slot, const Field* place) {
    request<true>(slot, reinterpret_cast<const uint4*>(place), 1);
  }
  // Its quads alternate with those of the warp's other lanes.
  __device__ __forceinline__ void request_interleaved(int slot, const uint4* first) {
    request<false>(slot, first, kernels::kWarpSize);
  }

  __device__ __forceinline__ void wait() const {
    if constexpr (Arch::kAsyncCopy) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  [[nodiscard]] __device__ __forceinline__ Field take(int slot) const {
    if constexpr (Arch::kAsyncCopy) {
      return load_quads<Field>(place_of(slot), kThreads);
    } else {
      return load_quads<Field>(sources_[slot], strides_[slot]);
    }
  }

 private:
  static constexpr int kQuads = sizeof(Field) / 16;

  static __device__ __forceinline__ uint4* place_of(int slot) {
    __shared__ uint4 quads[kSlots][kQuads][kThreads];
    return &quads[slot][0][threadIdx.x];
  }

  template <bool kIsScattered>
  __device__ __forceinline__ void request(int slot, const uint4* first, int stride) {
    sources_[slot] = first;
    strides_[slot] = stride;
    if constexpr (Arch::kAsyncCopy) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const u32 to = ptx::cvta_to_shared(place_of(slot) + i * kThreads);
        if constexpr (kIsScattered) {
          asm volatile("cp.async.ca.shared.global.L2::64B [%0], [%1], 16;" ::"r"(to), "l"(first + i * stride)
                       : "memory");
        } else {
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(first + i * stride) : "memory");
        }
      }
    }
  }

  const uint4* sources_[kSlots] = {};
  int strides_[kSlots] = {};
};

}  // namespace kernlet::msm
