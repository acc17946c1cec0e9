// Montgomery's product on a CPU.
#pragma once

#include "plugins/addons/msm/kernels/math/modulus.hpp"

namespace kernlet::msm {

// a b / R modulo p, and below a b / R + p. `a` plus p must be below R, so that no step needs another limb.
template <class Prime, int kBits>
[[gnu::noinline]] Natural<kBits> montgomery_product(const Natural<kBits>& a, const Natural<kBits>& b) {
  constexpr Natural<kBits> kP = Modulus<Prime>::kValue;
  // Gives the high limb of x y + low + carry, and leaves the other in `low`.
  const auto multiply_add = [](Limb x, Limb y, Limb& low, Limb carry) {
    const __uint128_t product = __uint128_t{x} * y;
    auto high = static_cast<Limb>(product >> 64);
    high += __builtin_add_overflow(low, static_cast<Limb>(product), &low) ? 1 : 0;
    high += __builtin_add_overflow(low, carry, &low) ? 1 : 0;
    return high;
  };
  Natural<kBits> sum{};
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) {
    Limb top = 0;
    KL_EACH_LIMB
    for (int j = 0; j < a.kLimbs; ++j) top = multiply_add(a[j], b[i], sum[j], top);
    const Limb m = sum[0] * Modulus<Prime>::kNegativeInverse;
    Limb carry = multiply_add(kP[0], m, sum[0], 0);
    KL_EACH_LIMB
    for (int j = 1; j < a.kLimbs; ++j) {
      carry = multiply_add(kP[j], m, sum[j], carry);
      sum[j - 1] = sum[j];
    }
    sum[a.kLimbs - 1] = top + carry;
  }
  return sum;
}

}  // namespace kernlet::msm
