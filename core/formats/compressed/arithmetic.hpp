// The compressor computes in f32, or in f64 for f64 data. These are the operations that serve both.
#pragma once

#include "core/formats/floats.hpp"

// KL_PORTABLE for long functions on rare paths. Inlined, they make a kernel's usual path jump through cold code.
#ifdef __CUDACC__
#define KL_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define KL_OUT_OF_LINE
#endif

namespace kernlet {

#ifdef __CUDA_ARCH__
KL_PORTABLE u64 bits_of(double value) { return __double_as_longlong(value); }
KL_PORTABLE double real_from_bits(u64 bits) { return __longlong_as_double(bits); }
KL_PORTABLE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
KL_PORTABLE double rounded_sum(double a, double b) { return __dadd_rn(a, b); }
KL_PORTABLE double rounded_reciprocal(double value) { return __drcp_rn(value); }
KL_PORTABLE double rounded_root(double value) { return __dsqrt_rn(value); }
KL_PORTABLE float fused_multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
KL_PORTABLE double fused_multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }
KL_PORTABLE float magnitude_of(float value) { return fabsf(value); }
KL_PORTABLE double magnitude_of(double value) { return fabs(value); }
#else
KL_PORTABLE u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }
KL_PORTABLE double real_from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }
KL_PORTABLE double rounded_product(double a, double b) { return a * b; }
KL_PORTABLE double rounded_sum(double a, double b) { return a + b; }
KL_PORTABLE double rounded_reciprocal(double value) { return 1.0 / value; }
KL_PORTABLE double rounded_root(double value) { return __builtin_sqrt(value); }
KL_PORTABLE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
KL_PORTABLE double fused_multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
KL_PORTABLE float magnitude_of(float value) { return __builtin_fabsf(value); }
KL_PORTABLE double magnitude_of(double value) { return __builtin_fabs(value); }
#endif

KL_PORTABLE float real_from_bits(u32 bits) { return float_from_bits(bits); }

struct F64 {
  static constexpr int kDtype = 0x14002;
  double value;
};

// FP8 is only kept as it is, so it needs no arithmetic.
struct F8E4m3 {
  static constexpr int kDtype = 0x1080A;
  u8 bits;
};
struct F8E5m2 {
  static constexpr int kDtype = 0x1080C;
  u8 bits;
};

KL_PORTABLE constexpr bool is_fp8(int dtype) { return dtype == F8E4m3::kDtype || dtype == F8E5m2::kDtype; }
KL_PORTABLE constexpr bool is_compressible(int dtype) {
  return is_float_dtype(dtype) || dtype == F64::kDtype || is_fp8(dtype);
}
KL_PORTABLE constexpr int bytes_of_dtype(int dtype) { return (dtype >> 8 & 0xFF) / 8; }

template <class Real>
struct Precision;

template <>
struct Precision<float> {
  using Integer = u32;
  using Signed = int;
  static constexpr int kFractionBits = 23;
  static constexpr int kBias = 127;
  static constexpr float kSmallestNormal = 0x1p-126F;
  static constexpr float kLargest = 0x1.fffffep127F;
};

template <>
struct Precision<double> {
  using Integer = u64;
  using Signed = i64;
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr double kSmallestNormal = 0x1p-1022;
  static constexpr double kLargest = 0x1.fffffffffffffp1023;
};

template <class Integer>
constexpr Integer kTopBit = Integer{1} << (8 * sizeof(Integer) - 1);

// The exponent must be that of a normal number.
template <class Real>
KL_PORTABLE Real power_of_two(int exponent) {
  using Of = Precision<Real>;
  const int biased = exponent + Of::kBias;
  return real_from_bits(static_cast<typename Of::Integer>(biased) << Of::kFractionBits);
}

// The number just below a positive one. Below infinity is the largest.
template <class Real>
KL_PORTABLE Real just_below(Real value) {
  return real_from_bits(bits_of(value) - 1);
}

}  // namespace kernlet
