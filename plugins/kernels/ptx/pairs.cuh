// Arithmetic on pairs (f16x2 and bf16x2): two 16-bit values in one register, the first in the low half.
#pragma once

#include "core/formats/floats.hpp"

namespace kernlet::ptx {

constexpr u32 kEachHalf = 0x00010001;  // Multiplying by this repeats 16 bits in both halves.
constexpr u32 kSignBits = 0x8000 * kEachHalf;

template <class T>
constexpr bool kIsF16 = T::kDtype == F16::kDtype;

// The magic number of fast integer conversion: 1024 in f16 and 128 in bf16. Its last place is 1, so an integer that is
// ORed into its mantissa is added to it.
template <class T>
constexpr u32 kMagic = (kIsF16<T> ? 0x6400 : 0x4300) * kEachHalf;

template <class T>
constexpr float kMagicValue = kIsF16<T> ? 1024 : 128;

template <class T>
constexpr u32 kOnes = (kIsF16<T> ? 0x3C00 : 0x3F80) * kEachHalf;

template <class Arch, class T>
__device__ __forceinline__ u32 cvt_rn_x2(float first, float second) {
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

// Dithered rounding. Each magnitude gets its dither, in 2^-32 of T's last place, and is then truncated. Over evenly
// spread dithers the errors cancel, and a value that T holds stays as it is. NaN needs a dither of 0.
template <class Arch, class T>
__device__ __forceinline__ u32 cvt_dithered_x2(float first, u32 first_dither, float second, u32 second_dither) {
  constexpr int kDropped = kIsF16<T> ? 13 : 16;  // The bits of f32's mantissa that T lacks.
  const u32 low = bits_of(first) + (first_dither >> (32 - kDropped));
  const u32 high = bits_of(second) + (second_dither >> (32 - kDropped));
  if constexpr (kIsF16<T>) {
    return cvt_rn_x2<Arch, T>(float_from_bits(low & ~0U << kDropped), float_from_bits(high & ~0U << kDropped));
  } else {
    return __byte_perm(low, high, 0x7632);
  }
}

template <class T>
__device__ __forceinline__ u32 fma_x2(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kIsF16<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// Ampere has no add or mul for bf16x2, so both are an fma: a * 1 + b, and a * b + (-0).
template <class T>
__device__ __forceinline__ u32 add_x2(u32 a, u32 b) {
  return fma_x2<T>(a, kOnes<T>, b);
}
template <class T>
__device__ __forceinline__ u32 mul_x2(u32 a, u32 b) {
  return fma_x2<T>(a, b, kSignBits);
}

// Repeats one half of a pair in both. This costs nothing: it becomes an operand modifier of the next instruction.
__device__ __forceinline__ u32 broadcast_half(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half == 0 ? halves[0] : halves[1]));
  return pair;
}

// (bits & mask) | others, in one instruction.
__device__ __forceinline__ u32 lop3_and_or(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// Byte i of the result is the byte of `low` and `high` that nibble i of `selector` names. Unlike __byte_perm, it does
// not mask the selector, whose four nibbles must be below 8.
__device__ __forceinline__ u32 prmt(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(low), "r"(high));
  return selector;
}

// Adds the products of four unsigned bytes and four signed ones to the bits of an int32.
__device__ __forceinline__ u32 dp4a_u8_s8(u32 unsigned_bytes, u32 signed_bytes, u32 sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
  return sum;
}

// Converts the lowest nibble of each half to T, less 8.
template <class T>
__device__ __forceinline__ u32 dequant_u4_minus_8(u32 bits) {
  return add_x2<T>(lop3_and_or(bits, 15 * kEachHalf, kMagic<T>), (kMagic<T> | kSignBits) + 8 * kEachHalf);
}

// Converts the code in the lowest bits of each half to T, less a zero point. Each half of `zero_terms` holds
// kMagicValue + kLargestCode - zero, which unlike kMagicValue + zero is exact in bf16 for any byte. The lop3 gives the
// same with the code, to subtract.
template <class T, u32 kLargestCode>
__device__ __forceinline__ u32 dequant_minus_zero(u32 bits, u32 zero_terms) {
  asm("lop3.b32 %0, %0, %1, %2, 0xAE;" : "+r"(bits) : "r"(kLargestCode * kEachHalf), "r"(kMagic<T>));
  return fma_x2<T>(bits, kOnes<T> | kSignBits, zero_terms);
}

// Converts the two signed bytes of a 16-bit word to T.
template <class T>
__device__ __forceinline__ u32 dequant_s8(u32 bytes) {
  if constexpr (kIsF16<T>) {
    return add_x2<T>(__byte_perm(bytes ^ 0x8080, kMagic<T>, 0x5150), (kMagic<T> | kSignBits) + 128 * kEachHalf);
  } else {
    // bf16's mantissa holds the low seven bits. The sign bit makes the subtrahend 256 instead of 128.
    const u32 apart = __byte_perm(bytes, 0, 0x4140);
    return add_x2<T>(lop3_and_or(apart, 127 * kEachHalf, kMagic<T>),
                     lop3_and_or(apart, 128 * kEachHalf, kMagic<T> | kSignBits));
  }
}

// Converts the two FP8 numbers of a 16-bit word to f16.
template <class Arch, bool kE5m2>
__device__ __forceinline__ u32 cvt_f16x2_fp8x2(u32 bytes) {
  if constexpr (kE5m2) {
    return __byte_perm(bytes, 0, 0x1404);
  } else if constexpr (Arch::kFp8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(static_cast<u16>(bytes)));
    return bytes;
  } else {
    // Shifted into f16's fields, the bits give value / 256, and 0x5C00 is 256. Only NaN's code carries into bit 14.
    const u32 high = __byte_perm(bytes, 0, 0x1404);
    const u32 magnitudes = (high >> 1) & (0x3F80 * kEachHalf);
    const u32 nans = (magnitudes + 0x80 * kEachHalf) & (0x4000 * kEachHalf);
    return mul_x2<F16>((high & kSignBits) | magnitudes | nans, 0x5C00 * kEachHalf);
  }
}

// Four bytes of E4M3, the first lowest. A finite value saturates. Only Ada and later have it.
__device__ __forceinline__ u32 cvt_rn_e4m3x4(float first, float second, float third, float fourth) {
  u32 bytes = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

// 1 / value, within 1 ulp. A subnormal input counts as 0.
__device__ __forceinline__ float rcp_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// 2^exponent, within 2 ulp. A subnormal result becomes 0.
__device__ __forceinline__ float ex2_approx(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

}  // namespace kernlet::ptx
