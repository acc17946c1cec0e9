// mma.sp, whose A operand is 2:4 sparse. Ampere and later GPUs have it.
#pragma once

#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::ptx {

// From CUDA 12.5 the instruction can be told that the metadata's indices ascend. Later GPUs need that for full speed.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define KL_SPARSE_MMA_NAME "mma.sp::ordered_metadata"
#else
#define KL_SPARSE_MMA_NAME "mma.sp"
#endif

#define KL_SPARSE_MMA(types, constraint, selector)                                   \
  asm(KL_SPARSE_MMA_NAME ".sync.aligned.m16n8" types                                 \
                         " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, " \
                         "{%0, %1, %2, %3}, %12, %13;"                               \
      : constraint(acc.x), constraint(acc.y), constraint(acc.z), constraint(acc.w)   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(metadata), "n"(selector))

// mma or mma_int8 over twice as much of K. `a` holds the kept values and `metadata` their indices. For floats,
// kSelector (the sparsity selector) says which two lanes of each quad supply the metadata.
template <class T, int kSelector, bool kASigned, bool kBSigned>
__device__ __forceinline__ void mma_sp(float4& c, const uint4& a, const uint4& b, u32 metadata) {
  if constexpr (float4& acc = c; T::kDtype == F16::kDtype) {
    KL_SPARSE_MMA("k32.row.col.f32.f16.f16.f32", "+f", kSelector);
  } else if constexpr (T::kDtype == Bf16::kDtype) {
    KL_SPARSE_MMA("k32.row.col.f32.bf16.bf16.f32", "+f", kSelector);
  } else {
    with_int32_accumulators(c, [&](uint4& acc) {
      if constexpr (kASigned && kBSigned) KL_SPARSE_MMA("k64.row.col.s32.s8.s8.s32", "+r", 0);
      if constexpr (kASigned && !kBSigned) KL_SPARSE_MMA("k64.row.col.s32.s8.u8.s32", "+r", 0);
      if constexpr (!kASigned && kBSigned) KL_SPARSE_MMA("k64.row.col.s32.u8.s8.s32", "+r", 0);
      if constexpr (!kASigned && !kBSigned) KL_SPARSE_MMA("k64.row.col.s32.u8.u8.s32", "+r", 0);
    });
  }
}
#undef KL_SPARSE_MMA
#undef KL_SPARSE_MMA_NAME

}  // namespace kernlet::ptx
