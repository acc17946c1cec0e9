// Arithmetic on two 16-bit values in one word, the first in the low half.
#pragma once

#include "core/formats/floats.hpp"

namespace kernlet::ptx {

constexpr u32 kEachHalf = 0x00010001;
constexpr u32 kSigns = 0x8000 * kEachHalf;

template <class T>
constexpr bool kIsHalf = T::kDtype == F16::kDtype;

// 1024 in f16 and 128 in bf16: an integer put in the mantissa is added to it.
template <class T>
constexpr u32 kBase = (kIsHalf<T> ? 0x6400 : 0x4300) * kEachHalf;

template <class T>
constexpr float kBaseValue = kIsHalf<T> ? 1024 : 128;

template <class T>
constexpr u32 kOnes = (kIsHalf<T> ? 0x3C00 : 0x3F80) * kEachHalf;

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

// Dithered rounding. Each magnitude gets its dither, in 2^-32 of T's last place, and is then truncated. Over evenly
// spread dithers the errors cancel, and a value that T holds stays as it is. NaN needs a dither of 0.
template <class Arch, class T>
__device__ __forceinline__ u32 pack_dithered(float first, u32 first_dither, float second, u32 second_dither) {
  constexpr int kDropped = kIsHalf<T> ? 13 : 16;
  const u32 low = bits_of(first) + (first_dither >> (32 - kDropped));
  const u32 high = bits_of(second) + (second_dither >> (32 - kDropped));
  if constexpr (kIsHalf<T>) {
    return pack_pair<Arch, T>(float_from_bits(low & ~0U << kDropped), float_from_bits(high & ~0U << kDropped));
  } else {
    return __byte_perm(low, high, 0x7632);
  }
}

template <class T>
__device__ __forceinline__ u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kIsHalf<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// Ampere has no other instruction for bf16.
template <class T>
__device__ __forceinline__ u32 add(u32 a, u32 b) {
  return multiply_add<T>(a, kOnes<T>, b);
}
template <class T>
__device__ __forceinline__ u32 multiply(u32 a, u32 b) {
  return multiply_add<T>(a, b, kSigns);
}

// One half in both places. The instruction that uses it does this for free.
__device__ __forceinline__ u32 both(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half == 0 ? halves[0] : halves[1]));
  return pair;
}

// (bits & mask) | others, in one instruction.
__device__ __forceinline__ u32 merge_bits(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// The lowest nibble of each half, less 8.
template <class T>
__device__ __forceinline__ u32 centred_nibbles(u32 bits) {
  return add<T>(merge_bits(bits, 15 * kEachHalf, kBase<T>), (kBase<T> | kSigns) + 8 * kEachHalf);
}

// The same, less a zero point. `tops` holds kBaseValue + 15 - zero, which unlike kBaseValue + zero is exact in bf16 for
// any byte. The lop3 inverts the nibbles.
template <class T>
__device__ __forceinline__ u32 nibbles_less_zero(u32 bits, u32 tops) {
  asm("lop3.b32 %0, %0, %1, %2, 0xAE;" : "+r"(bits) : "r"(15 * kEachHalf), "r"(kBase<T>));
  return multiply_add<T>(bits, kOnes<T> | kSigns, tops);
}

// The two signed bytes of a 16-bit word.
template <class T>
__device__ __forceinline__ u32 signed_bytes(u32 bytes) {
  if constexpr (kIsHalf<T>) {
    return add<T>(__byte_perm(bytes ^ 0x8080, kBase<T>, 0x5150), (kBase<T> | kSigns) + 128 * kEachHalf);
  } else {
    // The mantissa holds seven bits. The eighth makes what is subtracted 256 instead of 128.
    const u32 apart = __byte_perm(bytes, 0, 0x4140);
    return add<T>(merge_bits(apart, 127 * kEachHalf, kBase<T>), merge_bits(apart, 128 * kEachHalf, kBase<T> | kSigns));
  }
}

// The two FP8 numbers of a 16-bit word, as f16.
template <class Arch, bool kE5m2>
__device__ __forceinline__ u32 widen_fp8(u32 bytes) {
  if constexpr (kE5m2) {
    return __byte_perm(bytes, 0, 0x1404);
  } else if constexpr (Arch::kFp8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(static_cast<u16>(bytes)));
    return bytes;
  } else {
    // In place the bits stand for a 256th. The code of NaN carries into the exponent's top bit.
    const u32 high = __byte_perm(bytes, 0, 0x1404);
    const u32 magnitudes = (high >> 1) & (0x3F80 * kEachHalf);
    const u32 nans = (magnitudes + 0x80 * kEachHalf) & (0x4000 * kEachHalf);
    return multiply<F16>((high & kSigns) | magnitudes | nans, 0x5C00 * kEachHalf);
  }
}

// Within one unit in the last place. A subnormal counts as 0.
__device__ __forceinline__ float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Within two units in the last place. Subnormal results become 0.
__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

}  // namespace kernlet::ptx
