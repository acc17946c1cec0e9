// Turns values into whole numbers of steps, and tells which of them would not come back within the bound.
#pragma once

#include "core/formats/compressed/container.hpp"

namespace kernlet::compressed {

// NaN, which equals nothing, stands for no fill value.
KL_PORTABLE double no_fill() { return real_from_bits(u64{0x7FF8} << 48); }

// A declared fill value as the type holds it.
KL_PORTABLE double fill_of_type(int dtype, double fill) {
  if (!(magnitude_of(fill) <= Precision<double>::kLargest) || is_fp8(dtype)) return no_fill();
  if (dtype == F64::kDtype) return fill;
  return with_float_type(dtype, [&]<class T>(T) { return double{T::from(static_cast<float>(fill)).widen()}; });
}

template <class Real>
struct Quantizer {
  using Of = Precision<Real>;
  using Integer = typename Of::Integer;

  // Adding kShift to a number below kMostSteps rounds it, and leaves the integer in the sum's low bits.
  static constexpr Real kMostSteps = static_cast<Real>(Integer{1} << (Of::kFractionBits - 1));
  static constexpr Real kShift = 3 * kMostSteps;

  Real step = 0;  // 0 if the bound is too small to have one. Every value is then kept as it is.
  Real inverse = 0;
  Real tolerance = 0;
  Real most_steps = kMostSteps;
  Real fill = 0;
  bool has_fill = false;

  Quantizer() = default;
  KL_PORTABLE Quantizer(int dtype, double bound, double declared_fill)
      : fill(static_cast<Real>(fill_of_type(dtype, declared_fill))), has_fill(magnitude_of(fill) <= Of::kLargest) {
    // Within these limits the step and its inverse are normal numbers.
    if (!(bound >= Of::kSmallestNormal)) return;
    bound = lesser<double>(bound, power_of_two<Real>(Of::kBias - 2));
    tolerance = static_cast<Real>(bound);
    if (tolerance > bound) tolerance = just_below(tolerance);

    if (bytes_of_dtype(dtype) == 2) {
      // A multiple of a power of two needs no second rounding to the narrow type, and is at most half a step away.
      step = tolerance = power_of_two<Real>(static_cast<int>(bits_of(tolerance) >> Of::kFractionBits) - Of::kBias + 1);
      const double overflow = dtype == F16::kDtype ? 0x1p16 : 0x1p128;
      most_steps = static_cast<Real>(lesser<double>(kMostSteps, overflow / step));
    } else {
      step = rounded_product(tolerance, Real{2 - 0x1p-7});  // A little short, which leaves room for rounding.
    }
    inverse = rounded_reciprocal(step);
  }

  struct Quantized {
    Integer steps;  // In two's complement.
    bool is_accepted;
  };

  // Rounding is monotonic, so the strict test on the rounded error implies the exact one. NaN fails every test. No
  // other value may come back as the fill value.
  template <bool kTestsFill = true>
  [[nodiscard]] KL_PORTABLE Quantized quantize(Real value) const {
    const Real shifted = fused_multiply_add(value, inverse, kShift);
    const Real steps = rounded_sum(shifted, -kShift);
    const Real restored = rounded_product(steps, step);
    bool is_accepted = magnitude_of(steps) < most_steps;
    is_accepted &= magnitude_of(rounded_sum(value, -restored)) < tolerance;
    if constexpr (kTestsFill) {
      is_accepted &= value != fill;
      is_accepted &= restored != fill;
    }
    return {bits_of(shifted) - bits_of(kShift), is_accepted};
  }

  static KL_PORTABLE Real restore(Integer steps, Real step) {
    return rounded_product(rounded_sum(real_from_bits(bits_of(kShift) + steps), -kShift), step);
  }
};

// Gives a header from header_for the rest of its fields.
KL_PORTABLE void finish(Header& header, double bound, double fill, u64 chunk_bytes) {
  header.stream_bytes = header.chunks_start() + chunk_bytes;
  header.bound = bound;
  header.step = header.dtype() == F64::kDtype ? Quantizer<double>(F64::kDtype, bound, fill).step
                                              : Quantizer<float>(header.dtype(), bound, fill).step;
  header.fill = fill_of_type(header.dtype(), fill);
  header.checksum = header.computed_checksum();
}

}  // namespace kernlet::compressed
