// The range and the RMS of the values that a relative bound refers to. Every entry is a maximum or a sum of integers,
// so the result is the same in whatever order the tiles are added.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"

namespace kernlet::compressed {

// An integer that sorts as the number does. That of a finite number is neither 0 nor all ones.
template <class Real>
KL_PORTABLE auto key_of(Real value) {
  using Integer = typename Precision<Real>::Integer;
  const Integer bits = bits_of(value);
  return bits ^ ((0 - (bits >> (8 * sizeof(Integer) - 1))) | kTopBit<Integer>);
}

template <class Integer>
KL_PORTABLE auto value_of_key(Integer key) {
  return real_from_bits((key & kTopBit<Integer>) != 0 ? key ^ kTopBit<Integer> : ~key);
}

template <class Real>
KL_PORTABLE bool is_summarized(Real value, Real fill) {
  bool is_counted = magnitude_of(value) <= Precision<Real>::kLargest;
  is_counted &= value != fill;
  return is_counted;
}

// The biased exponent, taking that of the smallest normal number for a subnormal one.
template <class Real>
KL_PORTABLE int exponent_of(Real value) {
  return greater(static_cast<int>(bits_of(magnitude_of(value)) >> Precision<Real>::kFractionBits), 1);
}

// For its square, a magnitude is cut to the 24 bits from the top of its tile's largest. That makes an RMS smaller by
// less than 1e-5, and never larger.
constexpr int kSquaredFractionBits = 23;

template <class Real>
KL_PORTABLE u32 aligned_magnitude(Real value, int tile_exponent) {
  using Of = Precision<Real>;
  const int exponent = exponent_of(value);
  const auto significand =
      bits_of(magnitude_of(value)) - (static_cast<typename Of::Integer>(exponent - 1) << Of::kFractionBits);
  return static_cast<u32>(significand >> (Of::kFractionBits - kSquaredFractionBits)) >>
         lesser(tile_exponent - exponent, 31);
}

// The summary of no values is all zeros.
struct Summary {
  static constexpr int kLimbBits = 24;
  static constexpr int kLimbs = 189;

  u64 largest_key;  // The key of the largest value, as a double.
  u64 complement_of_smallest_key;
  u64 count;
  // The sum of squares in fixed point, lowest limb first. Carries stay where they arise, and 2^40 tiles have room.
  u64 squares[kLimbs];

  // Calls `add(limb, amount)` for a tile's sum of squared aligned magnitudes.
  template <class Real, class Add>
  static KL_PORTABLE void spread_squares(u64 sum, int tile_exponent, const Add& add) {
    const int position = 2 * (tile_exponent - Precision<Real>::kBias + Precision<double>::kBias);
    constexpr u64 kLimbMask = (u64{1} << kLimbBits) - 1;
    int limb = position / kLimbBits;
    add(limb, sum << position % kLimbBits & kLimbMask);
    for (sum >>= kLimbBits - position % kLimbBits; sum != 0; sum >>= kLimbBits) add(++limb, sum & kLimbMask);
  }

  // Neither bound is ever above its exact value.
  [[nodiscard]] KL_PORTABLE double share_of_range(double share) const {
    if (count == 0) return 0;
    const double high = value_of_key(largest_key);
    const double low = value_of_key(~complement_of_smallest_key);
    if (rounded_sum(high, -low) <= kLargest) return product_down(share, sum_down(high, -low));
    return product_down(2, product_down(share, sum_down(high / 2, -low / 2)));
  }

  // The limbs above `top` are zeros.
  [[nodiscard]] KL_PORTABLE double share_of_rms(double share, int top = kLimbs) const {
    constexpr int kLimbsThatMatter = 5;
    top = lesser(top, int{kHighestLimb});
    while (top > 0 && squares[top] == 0) --top;
    if (count == 0 || squares[top] == 0) return 0;
    double sum = 0;
    for (int limb = greater(top - kLimbsThatMatter + 1, 0); limb <= top; ++limb) {
      sum = rounded_sum(rounded_product(sum, power_of_two<double>(-kLimbBits)), static_cast<double>(squares[limb]));
    }
    constexpr double kBelowAllRoundings = 1 - 0x1p-48;
    double rms = rounded_product(rounded_root(sum / static_cast<double>(count)), kBelowAllRoundings);
    const int exponent = top * kLimbBits / 2 - Precision<double>::kBias - kSquaredFractionBits;
    rms = product_down(product_down(rms, power_of_two<double>(exponent / 2)),
                       power_of_two<double>(exponent - exponent / 2));
    return product_down(share, rms);
  }

 private:
  static constexpr double kLargest = Precision<double>::kLargest;
  static constexpr int kHighestLimb = 4 * Precision<double>::kBias / kLimbBits + 3;
  static_assert(kHighestLimb < kLimbs);

  // a + b, rounded down. The sum must be finite and not negative.
  static KL_PORTABLE double sum_down(double a, double b) {
    const bool is_a_larger = magnitude_of(a) >= magnitude_of(b);
    const double sum = rounded_sum(a, b);
    return rounded_sum(sum, is_a_larger ? -a : -b) > (is_a_larger ? b : a) ? just_below(sum) : sum;
  }

  // a * b, rounded down, or 0 unless that is positive. The sign of the rounding error survives even if it underflows.
  static KL_PORTABLE double product_down(double a, double b) {
    const double product = rounded_product(a, b);
    if (!(product > 0)) return 0;
    const bool is_too_large = product > kLargest || (bits_of(fused_multiply_add(a, b, -product)) & kTopBit<u64>) != 0;
    return is_too_large ? just_below(product) : product;
  }
};

}  // namespace kernlet::compressed
