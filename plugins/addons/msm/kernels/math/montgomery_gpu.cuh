// Montgomery's product on a GPU.
#pragma once

#include "plugins/addons/msm/kernels/math/modulus.hpp"

namespace kernlet::msm {

// With a factor that it knows, ptxas splits a wide product in two.
template <class Prime>
__constant__ typename Modulus<Prime>::Number modulus_in_memory = Modulus<Prime>::kValue;
template <class Prime>
__constant__ u32 negative_inverse_in_memory = Modulus<Prime>::kNegativeInverse;

// A sum of rows, each a number times a limb, which is divided by R on the way.
//
// A 64-bit product lands in an aligned pair of registers, so the products at even limbs and those at odd ones are
// summed as two numbers. The top limbs of a row's numbers, with p's, must sum to less than 2^32. The chain that ends in
// them then carries nothing out, and has room for the other chain's carry. Every index is known once loops are
// unrolled.
template <class Prime>
class MontgomerySum {
 public:
  using Number = typename Modulus<Prime>::Number;
  static constexpr int kLimbs = Number::kLimbs;

  // Adds factor a at limb `row`, without a's limbs below `first`.
  KL_INLINE void add(int row, const Number& a, u32 factor, int first = 0) {
    add_chain(row, a, factor, first | 1, false);
    if (first == kLimbs - 1) return;
    add_chain(row, a, factor, first + first % 2, false);
    keep_carry(row);
  }

  // Adds the multiple of p that clears limb `row`.
  KL_INLINE void reduce(int row) {
    const Number& p = modulus_in_memory<Prime>;
    u32* own = limbs_[row % 2] + row;
    if (row > 0) own[0] = ptx::add_cc(own[0], limbs_[1 - row % 2][row]);
    // If p's lowest limb is 1, two products are saved.
    constexpr bool kEndsInOne = Modulus<Prime>::kNegativeInverse == ~0U;
    const u32 m =
        kEndsInOne ? negative_inverse_in_memory<Prime> - own[0] + 1 : own[0] * negative_inverse_in_memory<Prime>;
    add_chain(row, p, m, 1, row > 0);
    if constexpr (kEndsInOne) {
      ptx::add_cc(own[0], m);
      own[1] = ptx::addc_cc(own[1], 0);
    }
    add_chain(row, p, m, kEndsInOne ? 2 : 0, kEndsInOne);
    keep_carry(row);
  }

  [[nodiscard]] KL_INLINE Number result() const {
    Number even;
    Number odd;
    KL_EACH_LIMB
    for (int i = 0; i < kLimbs; ++i) even[i] = limbs_[0][kLimbs + i], odd[i] = limbs_[1][kLimbs + i];
    return even + odd;
  }

 private:
  // Takes every second limb of a, and leaves its carry in the flag.
  KL_INLINE void add_chain(int row, const Number& a, u32 factor, int first, bool takes_carry) {
    u32* own = limbs_[(row + first) % 2] + row;
    KL_EACH_LIMB
    for (int j = 0; j < kLimbs; ++j) {
      if (j < first || (j - first) % 2 != 0) continue;
      if (j == first && !takes_carry) {
        ptx::mad_wide_cc(own[j], own[j + 1], a[j], factor);
      } else {
        ptx::madc_wide_cc(own[j], own[j + 1], a[j], factor);
      }
    }
  }

  KL_INLINE void keep_carry(int row) {
    u32& top = limbs_[1 - row % 2][row + kLimbs];
    top = ptx::addc(top, 0);
  }

  u32 limbs_[2][2 * kLimbs] = {};
};

// a b / R modulo p, and at most a b / R + p. `a` is at most 2p.
template <class Prime, int kBits>
KL_INLINE Natural<kBits> inlined_product(const Natural<kBits>& a, const Natural<kBits>& b) {
  MontgomerySum<Prime> sum;
  KL_EACH_LIMB
  for (int row = 0; row < a.kLimbs; ++row) {
    sum.add(row, a, b[row]);
    sum.reduce(row);
  }
  return sum.result();
}

// Row i is limb i times itself and twice the limbs above it.
template <class Prime, int kBits>
KL_INLINE Natural<kBits> inlined_square(const Natural<kBits>& a) {
  MontgomerySum<Prime> sum;
  Natural<kBits> rest = a << 1;
  KL_EACH_LIMB
  for (int row = 0; row < a.kLimbs; ++row) {
    rest[row] = a[row];
    if (row + 1 < a.kLimbs) rest[row + 1] = a[row + 1] << 1;
    sum.add(row, rest, a[row], row);
    sum.reduce(row);
  }
  return sum.result();
}

// (a b + c d) / R with one reduction, and below 2p.
template <class Prime, int kBits>
KL_INLINE Natural<kBits> inlined_dot(const Natural<kBits>& a, const Natural<kBits>& b, const Natural<kBits>& c,
                                     const Natural<kBits>& d) {
  MontgomerySum<Prime> sum;
  KL_EACH_LIMB
  for (int row = 0; row < a.kLimbs; ++row) {
    sum.add(row, a, b[row]);
    sum.add(row, c, d[row]);
    sum.reduce(row);
  }
  // That is at most p + 8 p^2 / R.
  if constexpr (Modulus<Prime>::kBitLength <= kBits - 3) return sum.result();
  return less_if_possible(sum.result(), Modulus<Prime>::twice());
}

// The same for a b - kTimes c d.
template <class Prime, int kTimes = 1, int kBits>
KL_INLINE Natural<kBits> inlined_cross(const Natural<kBits>& a, const Natural<kBits>& b, const Natural<kBits>& c,
                                       const Natural<kBits>& d) {
  static_assert(kTimes == 1 || (kTimes == 5 && Modulus<Prime>::kBitLength <= kBits - 5), "24 p must be below R");
  Natural<kBits> negated = Modulus<Prime>::twice();
  subtract_from(negated, c);
  return inlined_dot<Prime>(a, b, kTimes == 5 ? (negated << 2) + negated : negated, d);
}

template <class Prime, int kBits>
KL_CALLED Natural<kBits> montgomery_product(Natural<kBits> a, Natural<kBits> b) {
  return inlined_product<Prime>(a, b);
}

template <class Prime, int kBits>
KL_CALLED Natural<kBits> montgomery_square(Natural<kBits> a) {
  return inlined_square<Prime>(a);
}

template <class Prime, int kBits>
KL_CALLED Natural<kBits> montgomery_cross(Natural<kBits> a, Natural<kBits> b, Natural<kBits> c, Natural<kBits> d) {
  return inlined_cross<Prime>(a, b, c, d);
}

}  // namespace kernlet::msm
