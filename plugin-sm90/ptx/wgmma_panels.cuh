// The wgmma forms that the sparse family needs: signed or unsigned bytes, and wgmma.sp, whose A operand is 2:4 sparse.
#pragma once

#include "plugin-sm90/ptx/wgmma.cuh"

namespace kernlet::ptx {

// wgmma_descriptor_128b for rows of 64 bytes in the 64-byte swizzle.
__device__ __forceinline__ u64 wgmma_descriptor_64b(const void* first) {
  constexpr u64 kSwizzle64 = u64{2} << 62;
  constexpr u64 kEightRows = 512 / 16;
  return kSwizzle64 | kEightRows << 32 | kEightRows << 16 | (cvta_to_shared(first) & 0x3FFFF) / 16;
}

#define KL_PANEL_WGMMA(n, count, constraint, variant, types, operands)                                          \
  asm volatile("wgmma.mma_async" variant ".sync.aligned.m64n" #n types " {" KL_NAMES_##count "}, " operands ";" \
               : KL_ACC_##count(constraint, 0)                                                                  \
               : "l"(a), "l"(b), "r"(metadata), "n"(kSelector))

#define KL_BY_SIGNS(n, count, variant, depth, operands)                                                       \
  if constexpr (kASigned && kBSigned) KL_PANEL_WGMMA(n, count, "+r", variant, depth ".s32.s8.s8", operands);  \
  if constexpr (kASigned && !kBSigned) KL_PANEL_WGMMA(n, count, "+r", variant, depth ".s32.s8.u8", operands); \
  if constexpr (!kASigned && kBSigned) KL_PANEL_WGMMA(n, count, "+r", variant, depth ".s32.u8.s8", operands); \
  if constexpr (!kASigned && !kBSigned) KL_PANEL_WGMMA(n, count, "+r", variant, depth ".s32.u8.u8", operands)

// acc += a times b transposed. With kIsSparse, 32 bytes of a multiply 64 of b; `metadata` and kSelector are mma_sp's.
#define KL_DEFINE_PANEL_WGMMA(n, count, i0, i1, i2, i3)                                               \
  template <class T, bool kIsSparse, int kSelector, bool kASigned, bool kBSigned>                     \
  __device__ __forceinline__ void wgmma_dense_or_sp(float(&acc)[count], u64 a, u64 b, u32 metadata) { \
    if constexpr (!kIsSparse) {                                                                       \
      wgmma<kernels::Dense, T>(acc, a, b, true);                                                      \
    } else if constexpr (kernels::kIsSame<T, F16>) {                                                  \
      KL_PANEL_WGMMA(n, count, "+f", ".sp", "k32.f32.f16.f16",                                        \
                     "%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 ", 1, 1, 1, 0, 0");                        \
    } else {                                                                                          \
      KL_PANEL_WGMMA(n, count, "+f", ".sp", "k32.f32.bf16.bf16",                                      \
                     "%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 ", 1, 1, 1, 0, 0");                        \
    }                                                                                                 \
  }                                                                                                   \
  template <class T, bool kIsSparse, int kSelector, bool kASigned, bool kBSigned>                     \
  __device__ __forceinline__ void wgmma_dense_or_sp(int(&acc)[count], u64 a, u64 b, u32 metadata) {   \
    if constexpr (kIsSparse) {                                                                        \
      KL_BY_SIGNS(n, count, ".sp", "k64", "%" #i0 ", %" #i1 ", %" #i2 ", 0, 1");                      \
    } else {                                                                                          \
      KL_BY_SIGNS(n, count, "", "k32", "%" #i0 ", %" #i1 ", 1");                                      \
    }                                                                                                 \
  }

KL_DEFINE_PANEL_WGMMA(16, 8, 8, 9, 10, 11)
KL_DEFINE_PANEL_WGMMA(64, 32, 32, 33, 34, 35)
KL_DEFINE_PANEL_WGMMA(256, 128, 128, 129, 130, 131)

}  // namespace kernlet::ptx
