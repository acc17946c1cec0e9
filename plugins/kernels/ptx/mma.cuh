// One warp's tensor-core instructions: ldmatrix, mma.sync and movmatrix.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/pairs.cuh"

namespace kernlet::ptx {

// Loads four matrices of 8 rows by 16 bytes from shared memory. Lane l gives the address of row l % 8 of matrix l / 8,
// and receives word l % 4 of row l / 4 of each matrix.
__device__ __forceinline__ uint4 ldmatrix_x4(u32 row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}
__device__ __forceinline__ uint4 ldmatrix_x4(const void* row) { return ldmatrix_x4(cvta_to_shared(row)); }

// ldmatrix_x4, with each matrix of 16-bit values transposed.
__device__ __forceinline__ uint4 ldmatrix_x4_trans(u32 row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}
__device__ __forceinline__ uint4 ldmatrix_x4_trans(const void* row) { return ldmatrix_x4_trans(cvta_to_shared(row)); }

// c[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane's fragments are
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

#define KL_MMA_FP8(types)                                                                                           \
  asm("mma.sync.aligned.m16n8k32.row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                                                  \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// int32 accumulators are kept as the bits of floats, so that one array serves every type. `update` gets the integers.
template <class Update>
__device__ __forceinline__ void with_int32_accumulators(float4& c, const Update& update) {
  uint4 acc{bits_of(c.x), bits_of(c.y), bits_of(c.z), bits_of(c.w)};
  update(acc);
  c = {float_from_bits(acc.x), float_from_bits(acc.y), float_from_bits(acc.z), float_from_bits(acc.w)};
}

#define KL_MMA_M8N8K16(types, first, second, of_a, of_b)                                   \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(first), "+r"(second)                                                          \
      : "r"(of_a), "r"(of_b))

#define KL_MMA_INT8(types)                                           \
  if constexpr (Arch::kMmaDepth == 16) {                             \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types               \
        ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
        "{%0, %1, %2, %3};"                                          \
        : "+r"(acc.x), "+r"(acc.y), "+r"(acc.z), "+r"(acc.w)         \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1)); \
  } else {                                                           \
    KL_MMA_M8N8K16(types, acc.x, acc.y, a.x, b0);                    \
    KL_MMA_M8N8K16(types, acc.z, acc.w, a.y, b0);                    \
    KL_MMA_M8N8K16(types, acc.x, acc.y, a.z, b1);                    \
    KL_MMA_M8N8K16(types, acc.z, acc.w, a.w, b1);                    \
  }

// c[16 x 8] += a[16 x 32] * b[32 x 8] in int8. The fragments are those of mma, with four bytes in place of each pair.
// Turing has only m8n8k16, and issues four of those.
template <class Arch, bool kASigned = true, bool kBSigned = true>
__device__ __forceinline__ void mma_int8(float4& c, const uint4& a, u32 b0, u32 b1) {
  with_int32_accumulators(c, [&](uint4& acc) {
    if constexpr (kASigned && kBSigned) {
      KL_MMA_INT8("s8.s8")
    } else if constexpr (kASigned) {
      KL_MMA_INT8("s8.u8")
    } else if constexpr (kBSigned) {
      KL_MMA_INT8("u8.s8")
    } else {
      KL_MMA_INT8("u8.u8")
    }
  });
}
#undef KL_MMA_INT8
#undef KL_MMA_M8N8K16

// The FP8 form of mma_int8. FP8 tensor cores accumulate with reduced precision, so kWidens converts the operands to f16
// and uses the f16 mma.
template <class Arch, bool kWidens, bool kAIsE5m2, bool kBIsE5m2>
__device__ __forceinline__ void mma_fp8(float4& c, const uint4& a, u32 b0, u32 b1) {
  if constexpr (kWidens || !Arch::kFp8Mma) {
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      const auto of_a = [&](u32 four) { return cvt_f16x2_fp8x2<Arch, kAIsE5m2>(four >> shift); };
      const auto of_b = [&](u32 four) { return cvt_f16x2_fp8x2<Arch, kBIsE5m2>(four >> shift); };
      mma<Arch, F16>(c, {of_a(a.x), of_a(a.y), of_a(a.z), of_a(a.w)}, of_b(b0), of_b(b1));
    }
  } else if constexpr (kAIsE5m2 && kBIsE5m2) {
    KL_MMA_FP8("f32.e5m2.e5m2.f32");
  } else if constexpr (kAIsE5m2) {
    KL_MMA_FP8("f32.e5m2.e4m3.f32");
  } else if constexpr (kBIsE5m2) {
    KL_MMA_FP8("f32.e4m3.e5m2.f32");
  } else {
    KL_MMA_FP8("f32.e4m3.e4m3.f32");
  }
}
#undef KL_MMA_FP8

// Transposes an 8 x 8 matrix of 16-bit values, of which lane 4g + t has row g and columns 2t and 2t + 1.
__device__ __forceinline__ u32 movmatrix_trans(u32 pair) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

}  // namespace kernlet::ptx
