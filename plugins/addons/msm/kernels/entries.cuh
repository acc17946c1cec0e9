// Finds the point of a sorted entry.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"

namespace kernlet::msm {

// Without the entry's sign.
template <class Point>
__device__ __forceinline__ const Point* point_of(const u8* points, u32 entry) {
  return reinterpret_cast<const Point*>(points + u64{entry & ~1U} * kEntryUnit);
}

// Four of an element's limbs.
template <class Field>
__device__ __forceinline__ u32* quad_in(Field& value, int index) {
  constexpr int kOfPart = sizeof(typename Field::Base) / 16;
  return &value.part(index / kOfPart).number[index % kOfPart * 4];
}

template <class Field>
__device__ __forceinline__ void set_quad(Field& value, int index, const uint4& quad) {
  u32* limbs = quad_in(value, index);
  limbs[0] = quad.x, limbs[1] = quad.y, limbs[2] = quad.z, limbs[3] = quad.w;
}

// Points are scattered, so L2 must not fetch their neighbours. A prefetch would bring whole lines.
template <class Field>
__device__ __forceinline__ Field gather(const Field* place) {
  Field value;
#pragma unroll
  for (int i = 0; i < sizeof(Field) / 16; ++i) {
    const uint4* own = reinterpret_cast<const uint4*>(place) + i;
#if __CUDA_ARCH__ >= 750
    uint4 quad;
    asm("ld.global.nc.L2::64B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(quad.x), "=r"(quad.y), "=r"(quad.z), "=r"(quad.w)
        : "l"(own));
    set_quad(value, i, quad);
#else
    set_quad(value, i, __ldg(own));
#endif
  }
  return value;
}

}  // namespace kernlet::msm
