// The tensor-core instruction of a whole warpgroup. It runs while the threads go on.
#pragma once

#include "core/formats/floats.hpp"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::ptx {

// For rows of 128 bytes, swizzled as the copy engine leaves them, from a multiple of 1024 bytes on. Adding 2 to it
// moves 16 values along the rows.
__device__ __forceinline__ u64 describe_rows(const void* first) {
  constexpr u64 kSwizzle128 = u64{1} << 62;
  constexpr u64 kEightRows = u64{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | 1 << 16 | (shared_address(first) & 0x3FFFF) / 16;
}

// Before the first product, and after the threads have touched its registers.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most kPending groups are unfinished. Naming the sums keeps the compiler from moving their uses above it.
template <int kPending, int kCount>
__device__ __forceinline__ void wait_for_products(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction names each register of its sums.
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
#define KL_SUMS_4(i) "+f"(sums[(i)]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define KL_SUMS_8(i) KL_SUMS_4(i), KL_SUMS_4((i) + 4)
#define KL_SUMS_16(i) KL_SUMS_8(i), KL_SUMS_8((i) + 8)
#define KL_SUMS_32(i) KL_SUMS_16(i), KL_SUMS_16((i) + 16)
#define KL_SUMS_64(i) KL_SUMS_32(i), KL_SUMS_32((i) + 32)
#define KL_SUMS_128(i) KL_SUMS_64(i), KL_SUMS_64((i) + 64)

#define KL_WGMMA(type, n, count, i0, i1, i2)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type \
               "." #type " {" KL_NAMES_##count "}, %" #i1 ", %" #i2 ", p, 1, 1, 0, 0; }"                           \
               : KL_SUMS_##count(0)                                                                                \
               : "r"(static_cast<u32>(adds)), "l"(a), "l"(b))

// sums[64 x n] = a[64 x 16] times b[n x 16] transposed, plus the sums if it `adds`. Warp w has rows 16w to 16w + 15,
// and each four of a lane's sums are those of an mma on the next eight columns.
#define KL_DEFINE_WGMMA(n, count, i0, i1, i2)                                           \
  template <class T>                                                                    \
  __device__ __forceinline__ void wgmma(float(&sums)[count], u64 a, u64 b, bool adds) { \
    if constexpr (T::kDtype == F16::kDtype) {                                           \
      KL_WGMMA(f16, n, count, i0, i1, i2);                                              \
    } else {                                                                            \
      KL_WGMMA(bf16, n, count, i0, i1, i2);                                             \
    }                                                                                   \
  }

KL_DEFINE_WGMMA(16, 8, 8, 9, 10)
KL_DEFINE_WGMMA(32, 16, 16, 17, 18)
KL_DEFINE_WGMMA(64, 32, 32, 33, 34)
KL_DEFINE_WGMMA(128, 64, 64, 65, 66)
KL_DEFINE_WGMMA(256, 128, 128, 129, 130)

}  // namespace kernlet::ptx
