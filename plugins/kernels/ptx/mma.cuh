// Tensor-core instructions and the packed pairs that they take.
#pragma once

#include "core/formats/floats.hpp"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::ptx {

// Two values rounded to a 16-bit type, the first in the low half.
template <class Arch, class T>
__device__ __forceinline__ u32 pack_pair(float first, float second) {
  if constexpr (!Arch::kBf16) {
    return T::from(first).bits | static_cast<u32>(T::from(second).bits) << 16;
  } else if constexpr (u32 pair; T::kDtype == Bf16::kDtype) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
}

// Four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8, and receives word l % 4 of row l / 4
// of each.
__device__ __forceinline__ uint4 load_matrices(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// c[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a.x, a.z: two pairs of row g; a.y, a.w: the same of row g + 8; b0, b1: the matching pairs of column g
//   c.x, c.y: row g, columns 2t and 2t + 1; c.z, c.w: the same of row g + 8
template <class Arch, class T>
__device__ __forceinline__ void mma(float4& c, const uint4& a, u32 b0, u32 b1) {
  static_assert(T::kDtype == F16::kDtype || Arch::kBf16, "this architecture multiplies only f16");
  if constexpr (T::kDtype == Bf16::kDtype) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else if constexpr (Arch::kMmaDepth == 16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
}

}  // namespace kernlet::ptx
