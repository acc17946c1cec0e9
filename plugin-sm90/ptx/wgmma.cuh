// wgmma, the asynchronous tensor-core instruction of a warpgroup (four warps), and setmaxnreg.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::ptx {

// The shared-memory matrix descriptor for rows of 128 bytes in TMA's 128-byte swizzle. `first` is aligned to 1024
// bytes. Bits 0, 16 and 32 start the address, the leading offset and the stride offset, each in units of 16 bytes.
__device__ __forceinline__ u64 wgmma_descriptor_128b(const void* first) {
  constexpr u64 kSwizzle128 = u64{1} << 62;
  constexpr u64 kEightRows = 1024 / 16;
  return kSwizzle128 | kEightRows << 32 | kEightRows << 16 | (cvta_to_shared(first) & 0x3FFFF) / 16;
}

// Moves a descriptor's address on by `chunks` times 16 bytes. Only the low word changes.
__device__ __forceinline__ u64 advance_descriptor(u64 descriptor, u32 chunks) {
  return (descriptor & ~u64{~0U}) | (static_cast<u32>(descriptor) + chunks);
}

// The fence must come before the first wgmma, and between any other access to its registers and a wgmma.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving what computes or uses the value past this point.
__device__ __forceinline__ void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void fence_operand(int& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class Value, int kCount>
__device__ __forceinline__ void fence_operand(Value (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) fence_operand(values[i]);
}

// Without the fences the compiler may make this a memset, which would put the accumulators in local memory.
template <class Accumulator, int kCount>
__device__ __forceinline__ void zero_accumulators(Accumulator (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    acc[i] = 0;
    fence_operand(acc[i]);
  }
}

// Waits until at most kPending committed groups are unfinished, and fences their accumulators.
template <int kPending, class Accumulators>
__device__ __forceinline__ void wgmma_wait_group(Accumulators& acc) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  fence_operand(acc);
}

// Moves registers between the warpgroups of a block.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The asm statement lists every accumulator register. Its other operands, i0 to i5 below, take the numbers after those.
#define KL_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KL_NAMES_16 KL_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KL_NAMES_32 KL_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KL_NAMES_64                                                                  \
  KL_NAMES_32                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KL_NAMES_128                                                                             \
  KL_NAMES_64                                                                                    \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define KL_ACC_4(constraint, i) \
  constraint(acc[(i)]), constraint(acc[(i) + 1]), constraint(acc[(i) + 2]), constraint(acc[(i) + 3])
#define KL_ACC_8(constraint, i) KL_ACC_4(constraint, i), KL_ACC_4(constraint, (i) + 4)
#define KL_ACC_16(constraint, i) KL_ACC_8(constraint, i), KL_ACC_8(constraint, (i) + 8)
#define KL_ACC_32(constraint, i) KL_ACC_16(constraint, i), KL_ACC_16(constraint, (i) + 16)
#define KL_ACC_64(constraint, i) KL_ACC_32(constraint, i), KL_ACC_32(constraint, (i) + 32)
#define KL_ACC_128(constraint, i) KL_ACC_64(constraint, i), KL_ACC_64(constraint, (i) + 64)

#define KL_WGMMA(n, count, constraint, types, flag, operands, ...)                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n types \
               " {" KL_NAMES_##count "}, " operands "; }"                                                 \
               : KL_ACC_##count(constraint, 0)                                                            \
               : "r"(static_cast<u32>(accumulates)), "l"(x), __VA_ARGS__)

// acc[64 x n] = w[64 x 32 bytes] times x[n x 32 bytes] transposed, plus acc if it `accumulates`. Warp i of the
// warpgroup has rows 16i to 16i + 15, and each four of a lane's accumulators are an mma's C fragment for the next eight
// columns. x is a descriptor. w is a descriptor too (the SS form), or an mma's A fragment in registers (the RS form).
#define KL_DEFINE_WGMMA(n, count, i0, i1, i2, i3, i4, i5)                                                              \
  template <class W, class X>                                                                                          \
  __device__ __forceinline__ void wgmma(float(&acc)[count], u64 w, u64 x, bool accumulates) {                          \
    using kernels::kIsSame;                                                                                            \
    if constexpr (kIsSame<X, F16>) {                                                                                   \
      KL_WGMMA(n, count, "+f", "k16.f32.f16.f16", i0, "%" #i2 ", %" #i1 ", p, 1, 1, %" #i3 ", 0", "l"(w),              \
               "n"(kIsSame<W, kernels::Transposed> ? 1 : 0));                                                          \
    } else if constexpr (kIsSame<X, Bf16>) {                                                                           \
      KL_WGMMA(n, count, "+f", "k16.f32.bf16.bf16", i0, "%" #i2 ", %" #i1 ", p, 1, 1, %" #i3 ", 0", "l"(w),            \
               "n"(kIsSame<W, kernels::Transposed> ? 1 : 0));                                                          \
    } else if constexpr (kIsSame<W, Fp8E4m3> && kIsSame<X, Fp8E4m3>) {                                                 \
      KL_WGMMA(n, count, "+f", "k32.f32.e4m3.e4m3", i0, "%" #i2 ", %" #i1 ", p, 1, 1", "l"(w));                        \
    } else if constexpr (kIsSame<W, Fp8E4m3>) {                                                                        \
      KL_WGMMA(n, count, "+f", "k32.f32.e4m3.e5m2", i0, "%" #i2 ", %" #i1 ", p, 1, 1", "l"(w));                        \
    } else if constexpr (kIsSame<X, Fp8E4m3>) {                                                                        \
      KL_WGMMA(n, count, "+f", "k32.f32.e5m2.e4m3", i0, "%" #i2 ", %" #i1 ", p, 1, 1", "l"(w));                        \
    } else {                                                                                                           \
      KL_WGMMA(n, count, "+f", "k32.f32.e5m2.e5m2", i0, "%" #i2 ", %" #i1 ", p, 1, 1", "l"(w));                        \
    }                                                                                                                  \
  }                                                                                                                    \
  template <class W, class X>                                                                                          \
  __device__ __forceinline__ void wgmma(u32(&acc)[count], u64 w, u64 x, bool accumulates) {                            \
    KL_WGMMA(n, count, "+r", "k32.s32.s8.s8", i0, "%" #i2 ", %" #i1 ", p", "l"(w));                                    \
  }                                                                                                                    \
  template <class X>                                                                                                   \
  __device__ __forceinline__ void wgmma(float(&acc)[count], const uint4& w, u64 x, bool accumulates) {                 \
    if constexpr (kernels::kIsSame<X, F16>) {                                                                          \
      KL_WGMMA(n, count, "+f", "k16.f32.f16.f16", i0,                                                                  \
               "{%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i1 ", p, 1, 1, 0", "r"(w.x), "r"(w.y), "r"(w.z),         \
               "r"(w.w));                                                                                              \
    } else if constexpr (kernels::kIsSame<X, Fp8E4m3>) {                                                               \
      KL_WGMMA(n, count, "+f", "k32.f32.e4m3.e4m3", i0, "{%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i1 ", p, 1, 1", \
               "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w));                                                                \
    } else {                                                                                                           \
      KL_WGMMA(n, count, "+f", "k16.f32.bf16.bf16", i0,                                                                \
               "{%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i1 ", p, 1, 1, 0", "r"(w.x), "r"(w.y), "r"(w.z),         \
               "r"(w.w));                                                                                              \
    }                                                                                                                  \
  }

KL_DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13)
KL_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
KL_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
KL_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)
KL_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133)

}  // namespace kernlet::ptx
