// A prime field, and its quadratic extension. Formulas are written once for both.
#pragma once

#ifdef __CUDACC__
#include "plugins/addons/msm/kernels/math/montgomery_gpu.cuh"
#else
#include "plugins/addons/msm/kernels/math/montgomery_cpu.hpp"
#endif

namespace kernlet::msm {

// In Montgomery's form, and below 2p. Each prime is below R / 4, so a product needs no final subtraction.
template <class OwnPrime>
struct Fp {
  using Prime = OwnPrime;
  using P = Modulus<Prime>;
  using Number = typename P::Number;
  using Base = Fp;
  static constexpr int kDegree = 1;

  Number number;

  static KL_INLINE Fp one() { return {P::r()}; }
  static KL_INLINE Fp from_plain(const Number& plain) { return {montgomery_product<Prime>(P::r_squared(), plain)}; }
  [[nodiscard]] KL_INLINE Number plain() const {
    return Fp{montgomery_product<Prime>(Number{1}, number)}.reduced().number;
  }
  // Below p.
  [[nodiscard]] KL_INLINE Fp reduced() const { return {less_if_possible(number, P::value())}; }
  [[nodiscard]] KL_INLINE bool is_zero() const {
    if (number[0] != 0 && number[0] != P::value()[0]) return false;
    return number == Number{} || number == P::value();
  }
  KL_INLINE Fp& part(int /*index*/) { return *this; }

  friend KL_INLINE Fp operator+(const Fp& a, const Fp& b) {
    return {less_if_possible(a.number + b.number, P::twice())};
  }
  friend KL_INLINE Fp operator-(Fp a, const Fp& b) {
    const bool is_negative = subtract_from(a.number, b.number) != 0;
    return {plus_if(is_negative, a.number, P::twice())};
  }
  friend KL_INLINE Fp select(bool takes_first, const Fp& a, const Fp& b) {
    return {select(takes_first, a.number, b.number)};
  }
};

// c0 + c1 u, where u^2 is the prime's kNonResidue.
template <class OwnPrime>
struct Fp2 {
  using Prime = OwnPrime;
  using Base = Fp<Prime>;
  static constexpr int kDegree = 2;
  static_assert(Prime::kNonResidue == -1 || Prime::kNonResidue == -5);

  Base c0;
  Base c1;

  static KL_INLINE Fp2 one() { return {Base::one(), {}}; }
  // -u^2 a.
  static KL_INLINE Base times_negated_u_squared(const Base& a) {
    if constexpr (Prime::kNonResidue == -1) return a;
    const Base twice = a + a;
    return twice + twice + a;
  }
  [[nodiscard]] KL_INLINE Fp2 reduced() const { return {c0.reduced(), c1.reduced()}; }
  [[nodiscard]] KL_INLINE bool is_zero() const { return c0.is_zero() && c1.is_zero(); }
  KL_INLINE Base& part(int index) { return index == 0 ? c0 : c1; }

  friend KL_INLINE Fp2 select(bool takes_first, const Fp2& a, const Fp2& b) {
    return {select(takes_first, a.c0, b.c0), select(takes_first, a.c1, b.c1)};
  }
};

template <class Prime>
KL_CALLED Fp2<Prime> operator+(Passed<Fp2<Prime>> a, Passed<Fp2<Prime>> b) {
  return {a.c0 + b.c0, a.c1 + b.c1};
}

template <class Prime>
KL_CALLED Fp2<Prime> operator-(Passed<Fp2<Prime>> a, Passed<Fp2<Prime>> b) {
  return {a.c0 - b.c0, a.c1 - b.c1};
}

template <class Field>
concept IsField = Field::kDegree > 0;

template <IsField Field>
KL_INLINE Field operator-(const Field& a) {
  return Field{} - a;
}

// As -a, in a third of the instructions. It takes 0 to p, so `a` must be reduced.
template <IsField Field>
KL_INLINE Field negated(Field a) {
  KL_EACH_LIMB
  for (int i = 0; i < Field::kDegree; ++i) {
    auto number = Field::Base::P::value();
    subtract_from(number, a.part(i).number);
    a.part(i).number = number;
  }
  return a;
}

template <IsField Field>
KL_INLINE bool operator==(const Field& a, const Field& b) {
  return (a - b).is_zero();
}

template <class Prime>
KL_INLINE Fp<Prime> conjugate(const Fp<Prime>& a) {
  return a;
}

template <class Prime>
KL_INLINE Fp2<Prime> conjugate(const Fp2<Prime>& a) {
  return {a.c0, -a.c1};
}

// A way to get the prime field's `product`, `square` and `cross`, which is a b - c d. This one makes little code.
struct Called {
  template <class Prime>
  static KL_INLINE Fp<Prime> product(const Fp<Prime>& a, const Fp<Prime>& b) {
    return {montgomery_product<Prime>(a.number, b.number)};
  }
  template <class Prime>
  static KL_INLINE Fp<Prime> square(const Fp<Prime>& a) {
    return {montgomery_square<Prime>(a.number)};
  }
  template <class Prime>
  static KL_INLINE Fp<Prime> cross(const Fp<Prime>& a, const Fp<Prime>& b, const Fp<Prime>& c, const Fp<Prime>& d) {
#ifdef __CUDACC__
    return {montgomery_cross<Prime>(a.number, b.number, c.number, d.number)};
#else
    return product(a, b) - product(c, d);
#endif
  }
};

template <class Prime>
KL_CALLED Fp2<Prime> complex_product(Passed<Fp2<Prime>> a, Passed<Fp2<Prime>> b) {
#ifdef __CUDACC__
  // Four products and two reductions multiply as much as Karatsuba's three of each, and add less.
  return {{inlined_cross<Prime, -Prime::kNonResidue>(a.c0.number, b.c0.number, a.c1.number, b.c1.number)},
          {inlined_dot<Prime>(a.c0.number, b.c1.number, a.c1.number, b.c0.number)}};
#else
  const auto low = Called::product(a.c0, b.c0);
  const auto high = Called::product(a.c1, b.c1);
  return {low - Fp2<Prime>::times_negated_u_squared(high), Called::product(a.c0 + a.c1, b.c0 + b.c1) - (low + high)};
#endif
}

template <class Prime>
KL_CALLED Fp2<Prime> complex_square(Passed<Fp2<Prime>> a) {
  const auto mixed = Called::product(a.c0, a.c1);
  const auto twice = mixed + mixed;
  const auto real = Called::product(a.c0 + a.c1, a.c0 - Fp2<Prime>::times_negated_u_squared(a.c1));
  if constexpr (Prime::kNonResidue == -1) return {real, twice};
  return {real + twice + twice, twice};
}

template <class Products = Called, IsField Field>
KL_INLINE Field product(const Field& a, const Field& b) {
  if constexpr (Field::kDegree == 1) {
    return Products::product(a, b);
  } else {
    return complex_product<typename Field::Prime>(a, b);
  }
}

template <class Products = Called, IsField Field>
KL_INLINE Field square(const Field& a) {
  if constexpr (Field::kDegree == 1) {
    return Products::square(a);
  } else {
    return complex_square<typename Field::Prime>(a);
  }
}

template <class Products = Called, IsField Field>
KL_INLINE Field cross(const Field& a, const Field& b, const Field& c, const Field& d) {
  if constexpr (Field::kDegree == 1) {
    return Products::cross(a, b, c, d);
  } else {
    return product(a, b) - product(c, d);
  }
}

template <IsField Field>
KL_INLINE Field operator*(const Field& a, const Field& b) {
  return product(a, b);
}

}  // namespace kernlet::msm
