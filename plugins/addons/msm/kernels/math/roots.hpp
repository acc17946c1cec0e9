// Inverses and square roots. Their time depends on the value.
#pragma once

#include "plugins/addons/msm/kernels/math/field.hpp"

namespace kernlet::msm {

// Kaliski's binary algorithm. 0 gives 0.
template <class Prime>
KL_CALLED Fp<Prime> inverse(Fp<Prime> a) {
  using Number = typename Fp<Prime>::Number;
  // With signs that each swap turns: a s = v 2^shifts and a r = -u 2^shifts, modulo p. And p = u s + v r.
  Number u = Modulus<Prime>::value();
  Number v = a.reduced().number;
  Number r{};
  Number s{1};
  int shifts = 0;
  bool is_negated = false;
  if (v == Number{}) return {};
  do {
    while (!v.bit(0)) {
      const int zeros = trailing_zeros(v[0] | Limb{1} << (kLimbBits - 1));
      v = v >> zeros;
      r = r << zeros;
      shifts += zeros;
    }
    Number down = v;
    Number up = u;
    subtract_from(up, v);
    const bool swaps = subtract_from(down, u) != 0;
    const Number both = r + s;
    u = select(swaps, v, u);
    v = select(swaps, up, down);
    r = select(swaps, s, r);
    s = both;
    is_negated = is_negated != swaps;
  } while (!(v == Number{}));

  // Now u is 1. The inverse in Montgomery's form is -r R^2 / 2^shifts.
  Fp<Prime> result = is_negated ? Fp<Prime>{r} : -Fp<Prime>{r};
  KL_NO_UNROLL
  for (int left = 2 * Number::kBits - shifts; left > 0; left -= Number::kBits - 1) {
    const int exponent = lesser(left, Number::kBits - 1);
    Number power;
    KL_EACH_LIMB
    for (int i = 0; i < power.kLimbs; ++i) power[i] = i == exponent / kLimbBits ? Limb{1} << exponent % kLimbBits : 0;
    result = result * Fp<Prime>::from_plain(power);
  }
  return result;
}

template <class Prime>
KL_INLINE Fp<Prime> norm_of(const Fp2<Prime>& a) {
  return square(a.c0) + Fp2<Prime>::times_negated_u_squared(square(a.c1));
}

template <class Prime>
KL_INLINE Fp2<Prime> inverse(const Fp2<Prime>& a) {
  const Fp<Prime> scale = inverse(norm_of(a));
  return {a.c0 * scale, -(a.c1 * scale)};
}

// Tonelli and Shanks. If there is no root, the result is none.
template <class Prime>
KL_CALLED Fp<Prime> square_root(Fp<Prime> a) {
  using Field = Fp<Prime>;
  // p - 1 is t 2^kTwoAdicity, so p's bits above that are (t - 1) / 2.
  const auto p = Modulus<Prime>::value();
  Field power = a;
  KL_NO_UNROLL
  for (int bit = Modulus<Prime>::kBitLength - 2; bit > Prime::kTwoAdicity; --bit) {
    power = square(power);
    if (p.bit(bit)) power = power * a;
  }
  Field root = power * a;
  if constexpr (Prime::kTwoAdicity > 1) {
    constexpr auto kUnity = Prime::root_of_unity();
    Field unity = Field::from_plain(kUnity);
    Field rest = power * root;  // root^2 = a rest, and the order of rest falls with each turn.
    for (int order = Prime::kTwoAdicity;;) {
      int own = 0;
      KL_NO_UNROLL
      for (Field each = rest; own < order && !(each == Field::one()); ++own) each = square(each);
      if (own == 0 || own == order) break;
      KL_NO_UNROLL
      for (; order > own + 1; --order) unity = square(unity);
      root = root * unity;
      unity = square(unity);
      rest = rest * unity;
      order = own;
    }
  }
  return root;
}

// If x^2 = a, then twice x.c0^2 is a.c0 plus a root of a's norm.
template <class Prime>
KL_CALLED Fp2<Prime> square_root(Fp2<Prime> a) {
  using Base = Fp<Prime>;
  const Base root_of_norm = square_root(norm_of(a));
  KL_NO_UNROLL
  for (int sign = 0; sign < 2; ++sign) {
    const Base twice = a.c0 + select(sign == 0, root_of_norm, -root_of_norm);
    const Base half{(twice.number + select(twice.number.bit(0), Modulus<Prime>::value(), typename Base::Number{})) >>
                    1};
    const Base c0 = square_root(half);
    if (!c0.is_zero() && square(c0) == half) return {c0, a.c1 * inverse(c0 + c0)};
  }
  return {{}, square_root(-a.c0 * inverse(Fp2<Prime>::times_negated_u_squared(Base::one())))};
}

}  // namespace kernlet::msm
