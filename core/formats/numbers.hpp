// Integer types and exactly rounded arithmetic for host and device. Nothing in this folder includes a standard
// header, so that NVRTC compiles the same text.
#pragma once

#ifdef __CUDACC__
#define KL_PORTABLE __host__ __device__ __forceinline__
#else
#define KL_PORTABLE inline
#endif

// KL_UNROLL keeps the arrays that a loop indexes in a GPU's registers. KL_NO_UNROLL keeps a rare loop small.
// KL_TABLE defines a constant that is indexed at run time, which a GPU keeps in global memory.
#ifdef __CUDA_ARCH__
#define KL_UNROLL _Pragma("unroll")
#define KL_NO_UNROLL _Pragma("unroll 1")
#define KL_TABLE __device__ constexpr
#else
#define KL_UNROLL
#define KL_NO_UNROLL
#define KL_TABLE inline constexpr
#endif

namespace kernlet {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class T>
KL_PORTABLE constexpr T divide_up(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class T>
KL_PORTABLE constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

template <class T>
KL_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KL_PORTABLE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// Each rounds once, to nearest even, and is never fused with a neighbour. Host code is built with -ffp-contract=off.
#ifdef __CUDA_ARCH__
KL_PORTABLE u32 bits_of(float value) { return __float_as_uint(value); }
KL_PORTABLE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
KL_PORTABLE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
KL_PORTABLE float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
KL_PORTABLE float rounded_reciprocal(float value) { return __frcp_rn(value); }
KL_PORTABLE float rounded_quotient(float a, float b) { return __fdiv_rn(a, b); }
#else
KL_PORTABLE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
KL_PORTABLE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
KL_PORTABLE float rounded_product(float a, float b) { return a * b; }
KL_PORTABLE float rounded_sum(float a, float b) { return a + b; }
KL_PORTABLE float rounded_reciprocal(float value) { return 1.0F / value; }
KL_PORTABLE float rounded_quotient(float a, float b) { return a / b; }
#endif

// 1 if an odd number of the bits are set.
#ifdef __CUDA_ARCH__
KL_PORTABLE u32 parity_of(u32 bits) { return __popc(bits) & 1; }
#else
KL_PORTABLE u32 parity_of(u32 bits) { return __builtin_parity(bits); }
#endif

constexpr u32 kSmallestNormalBits = 0x00800000;
constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanBits = 0x7FC00000;

// As integers, magnitudes sort as the floats do, with infinity and then NaN on top. A maximum cannot lose them.
KL_PORTABLE u32 magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFFU; }
KL_PORTABLE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

// Rounds to nearest even. The magnitude must be below 2^22: the sum then leaves the integer in its low bits.
KL_PORTABLE int nearest_integer(float value) {
  constexpr float kShift = 0x1.8p23F;
  return static_cast<int>(bits_of(rounded_sum(value, kShift)) - bits_of(kShift));
}

// code - zero, for integers below 2^23. A GPU's own conversion is several times slower.
KL_PORTABLE float difference_of(u32 code, u32 zero) {
  return float_from_bits(bits_of(0x1p23F) | code) - float_from_bits(bits_of(0x1p23F) | zero);
}

// The scale stored for a block with this largest magnitude: NaN if that is not finite, 0 if it is subnormal.
KL_PORTABLE float scale_of_block(u32 largest_bits) {
  if (largest_bits >= kInfinityBits) return float_from_bits(kNanBits);
  return largest_bits < kSmallestNormalBits ? 0.0F : float_from_bits(largest_bits);
}

}  // namespace kernlet
