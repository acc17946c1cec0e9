// Products of unsigned bytes on the tensor cores, from Ampere on. The fragments are those of ptx::mma_int8.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet::ptx {

// a[16 x 32] b[32 x 8].
__device__ __forceinline__ uint4 mma_u8_k32(const uint4& a, u32 b0, u32 b1) {
  uint4 c;
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {0, 0, 0, 0};"
      : "=r"(c.x), "=r"(c.y), "=r"(c.z), "=r"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  return c;
}

// c += a[16 x 16] b[16 x 8].
__device__ __forceinline__ void mma_u8_k16(uint4& c, u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.u8.u8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
               : "r"(a0), "r"(a1), "r"(b));
}

}  // namespace kernlet::ptx
