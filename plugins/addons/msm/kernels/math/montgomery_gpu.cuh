// Products of long numbers on the CUDA cores, and Montgomery's reduction of them.
#pragma once

#include "plugins/addons/msm/kernels/math/modulus.hpp"

namespace kernlet::msm {

// A sum of 64-bit products, as two numbers. A product lands in an aligned pair of registers, so those at even limbs and
// those at odd ones have a number each. Every index is known once the loops are unrolled.
template <int kLimbs>
struct ProductSum {
  u32 limbs[2][kLimbs + 2] = {};

  // Adds factor a[j] at limb shift + j, for every second j from `first` on. The flag is left with the carry.
  template <int kBits>
  KL_INLINE void add_chain(const Natural<kBits>& a, int first, u32 factor, int shift, bool takes_carry = false) {
    u32* own = limbs[(shift + first) % 2] + shift;
    KL_EACH_LIMB
    for (int j = 0; j < a.kLimbs; ++j) {
      if (j < first || (j - first) % 2 != 0) continue;
      if (j == first && !takes_carry) {
        ptx::mad_wide_cc(own[j], own[j + 1], a[j], factor);
      } else {
        ptx::madc_wide_cc(own[j], own[j + 1], a[j], factor);
      }
    }
  }

  // Adds factor a at limb `shift`, without a's limbs below `first`. Rows come from the lowest on, and a's top limb is
  // below 2^31. So the chain of that limb carries nothing out, and its last limb has room for the other chain's carry.
  template <int kBits>
  KL_INLINE void add_row(const Natural<kBits>& a, u32 factor, int shift, int first = 0, bool takes_carry = false) {
    add_chain(a, first | 1, factor, shift, takes_carry);
    if (first == a.kLimbs - 1) return;
    add_chain(a, first + first % 2, factor, shift);
    u32& top = limbs[(shift + 1) % 2][shift + a.kLimbs];
    top = ptx::addc(top, 0);
  }

  // The limbs from `first` on. Those below must carry nothing into them.
  template <int kBits>
  [[nodiscard]] KL_INLINE Natural<kBits> total(int first = 0) const {
    Natural<kBits> sum;
    const int shared = first == 0 ? 1 : 0;  // The odd number has no limb 0.
    sum[0] = limbs[0][0];
    KL_EACH_LIMB
    for (int i = shared; i < sum.kLimbs; ++i) {
      const u32 even = limbs[0][first + i];
      const u32 odd = limbs[1][first + i];
      sum[i] = i == shared ? ptx::add_cc(even, odd) : ptx::addc_cc(even, odd);
    }
    return sum;
  }
};

template <int kBits>
KL_INLINE Natural<2 * kBits> wide_product(const Natural<kBits>& a, const Natural<kBits>& b) {
  ProductSum<kBits / 16> sum;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) sum.add_row(a, b[i], i);
  return sum.template total<2 * kBits>();
}

// a b + c d.
template <int kBits>
KL_INLINE Natural<2 * kBits> wide_dot(const Natural<kBits>& a, const Natural<kBits>& b, const Natural<kBits>& c,
                                      const Natural<kBits>& d) {
  ProductSum<kBits / 16> sum;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) {
    sum.add_row(a, b[i], i);
    sum.add_row(c, d[i], i);
  }
  return sum.template total<2 * kBits>();
}

template <int kBits>
KL_INLINE Natural<2 * kBits> wide_square(const Natural<kBits>& a) {
  ProductSum<kBits / 16> above;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs - 1; ++i) above.add_row(a, a[i], i, i + 1);
  Natural<2 * kBits> square = above.template total<2 * kBits>() << 1;
  ptx::mad_wide_cc(square[0], square[1], a[0], a[0]);
  KL_EACH_LIMB
  for (int i = 1; i < a.kLimbs; ++i) ptx::madc_wide_cc(square[2 * i], square[2 * i + 1], a[i], a[i]);
  return square;
}

// With a factor that it knows, ptxas splits a wide product in two.
template <class Prime>
__constant__ typename Modulus<Prime>::Number modulus_in_memory = Prime::value();
template <class Prime>
__constant__ u32 negative_inverse_in_memory = Modulus<Prime>::kNegativeInverse;

// wide / R modulo p, and at most wide / R + p. Each step adds the multiple of p that clears one more limb.
template <class Prime, int kWideBits>
KL_INLINE Natural<kWideBits / 2> montgomery_reduce(const Natural<kWideBits>& wide) {
  using Number = Natural<kWideBits / 2>;
  constexpr int kLimbs = Number::kLimbs;
  const Number& p = modulus_in_memory<Prime>;
  ProductSum<2 * kLimbs> sum;
  Number high;
  KL_EACH_LIMB
  for (int i = 0; i < kLimbs; ++i) {
    sum.limbs[0][i] = wide[i];
    high[i] = wide[kLimbs + i];
  }
  KL_EACH_LIMB
  for (int i = 0; i < kLimbs; ++i) {
    u32& lowest = sum.limbs[i % 2][i];
    if (i > 0) lowest = ptx::add_cc(lowest, sum.limbs[1 - i % 2][i]);
    const u32 m = lowest * negative_inverse_in_memory<Prime>;
    sum.add_row(p, m, i, 0, i > 0);
  }
  return sum.template total<Number::kBits>(kLimbs) + high;
}

// As on a CPU. It is called, so that rare code stays small.
template <class Prime, int kBits>
KL_CALLED Natural<kBits> montgomery_product(Natural<kBits> a, Natural<kBits> b) {
  return montgomery_reduce<Prime>(wide_product(a, b));
}

}  // namespace kernlet::msm
