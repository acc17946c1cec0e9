// The three floating-point element types. Narrowing rounds to nearest even.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

constexpr float kHalfOverflow = 65520;  // From here on, f16 rounds to infinity.

// kDtype is the type's number in the C API.
struct F32 {
  static constexpr int kDtype = 0x12002;
  float value;

  static KL_PORTABLE F32 from(float value) { return {value}; }
  [[nodiscard]] KL_PORTABLE float widen() const { return value; }
};

struct Bf16 {
  static constexpr int kDtype = 0x11004;
  u16 bits;

  static KL_PORTABLE Bf16 from(float value) {
    const u32 wide = bits_of(value);
    if (magnitude_bits(value) > kInfinityBits) return {0x7FFF};
    return {static_cast<u16>((wide + 0x7FFFU + ((wide >> 16) & 1U)) >> 16)};
  }
  [[nodiscard]] KL_PORTABLE float widen() const { return float_from_bits(static_cast<u32>(bits) << 16); }
};

struct F16 {
  static constexpr int kDtype = 0x11002;
  u16 bits;

#ifdef __CUDA_ARCH__
  static KL_PORTABLE F16 from(float value) {
    F16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
  }
  [[nodiscard]] KL_PORTABLE float widen() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#else
  static constexpr u32 kBiasDifference = (127U - 15U) << 23;

  static KL_PORTABLE F16 from(float value) {
    const u32 sign = (bits_of(value) >> 16) & 0x8000U;
    const u32 magnitude = magnitude_bits(value);
    if (magnitude > kInfinityBits) return {0x7FFF};
    if (magnitude >= bits_of(kHalfOverflow)) return {static_cast<u16>(sign | 0x7C00U)};
    if (magnitude < bits_of(0x1p-14F)) {
      // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so this sum does the rounding.
      return {static_cast<u16>(sign | (bits_of(float_from_bits(magnitude) + 0.5F) - bits_of(0.5F)))};
    }
    return {static_cast<u16>(sign | ((magnitude - kBiasDifference + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13))};
  }
  [[nodiscard]] KL_PORTABLE float widen() const {
    const u32 sign = (bits & 0x8000U) << 16;
    const u32 magnitude = bits & 0x7FFFU;
    if (magnitude >= 0x7C00U) return float_from_bits(sign | kInfinityBits | (magnitude << 13));
    if (magnitude < 0x0400U) return float_from_bits(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + kBiasDifference));
  }
#endif
};

KL_PORTABLE constexpr bool is_float_dtype(int dtype) {
  return dtype == F32::kDtype || dtype == F16::kDtype || dtype == Bf16::kDtype;
}

// Calls `visit` with a value of the element type. `dtype` must be one of the three.
template <class Visitor>
KL_PORTABLE auto with_float_type(int dtype, const Visitor& visit) {
  if (dtype == F16::kDtype) return visit(F16{});
  if (dtype == Bf16::kDtype) return visit(Bf16{});
  return visit(F32{});
}

KL_PORTABLE float load_float(const void* data, int dtype, i64 index) {
  return with_float_type(dtype, [&]<class T>(T) { return static_cast<const T*>(data)[index].widen(); });
}

KL_PORTABLE void store_float(void* data, int dtype, i64 index, float value) {
  with_float_type(dtype, [&]<class T>(T) { static_cast<T*>(data)[index] = T::from(value); });
}

}  // namespace kernlet
