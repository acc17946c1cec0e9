// The group law, for every pair of points of the curve: equal, opposite, infinite, or outside the subgroup.
#pragma once

#include "plugins/addons/msm/kernels/math/curves.hpp"
#include "plugins/addons/msm/kernels/math/roots.hpp"

namespace kernlet::msm {

// Infinity is (0, 0), which is on none of the curves.
template <class Field>
struct Affine {
  Field x;
  Field y;

  [[nodiscard]] KL_INLINE bool is_infinity() const { return y.is_zero() && x.is_zero(); }
};

// The point (x / zz, y / zzz), where zz^3 = zzz^2. It is infinity if zz is 0.
template <class Field>
struct Xyzz {
  Field x;
  Field y;
  Field zz;
  Field zzz;

  static KL_INLINE Xyzz of_finite(const Affine<Field>& point) { return {point.x, point.y, Field::one(), Field::one()}; }
  [[nodiscard]] KL_INLINE bool is_infinity() const { return zz.is_zero(); }
};

// 3 x^2, the numerator of a tangent's slope.
template <class Field>
KL_CALLED Field tangent_rise(Passed<Field> x) {
  const Field xx = square(x);
  return xx + xx + xx;
}

// Adds the point that has these x and y over the sum's own zz and zzz. Both are finite.
template <class Products, class Field>
KL_INLINE void add_rescaled(Xyzz<Field>& sum, const Field& x, const Field& y) {
  // The slope is rise / run. For opposite points the run is 0, and so is the new zz.
  Field run = x - sum.x;
  Field rise = y - sum.y;
  const bool is_tangent = run.is_zero() && rise.is_zero();
  if (is_tangent) {
    run = sum.y + sum.y;
    rise = tangent_rise<Field>(sum.x);
  }
  const Field run_squared = square<Products>(run);
  const Field run_cubed = product<Products>(run, run_squared);
  const Field first_x = product<Products>(sum.x, run_squared);
  sum.zz = product<Products>(sum.zz, run_squared);
  sum.zzz = product<Products>(sum.zzz, run_cubed);
  sum.x = square<Products>(rise) - (first_x + first_x);
  if (!is_tangent) sum.x = sum.x - run_cubed;
  sum.y = cross<Products>(rise, first_x - sum.x, sum.y, run_cubed);
}

template <class Products = Called, class Field>
KL_INLINE void add_finite(Xyzz<Field>& sum, const Affine<Field>& point) {
  const Field x = product<Products>(point.x, sum.zz);
  add_rescaled<Products>(sum, x, product<Products>(point.y, sum.zzz));
}

template <class Products = Called, class Field>
KL_INLINE void add_finite(Xyzz<Field>& sum, const Xyzz<Field>& point) {
  sum.x = product<Products>(sum.x, point.zz);
  const Field x = product<Products>(point.x, sum.zz);
  sum.zz = product<Products>(sum.zz, point.zz);
  sum.y = product<Products>(sum.y, point.zzz);
  const Field y = product<Products>(point.y, sum.zzz);
  sum.zzz = product<Products>(sum.zzz, point.zzz);
  add_rescaled<Products>(sum, x, y);
}

template <class Field>
KL_CALLED void add_to(Xyzz<Field>& sum, const Affine<Field>& point) {
  if (point.is_infinity()) return;
  if (!sum.is_infinity()) return add_finite(sum, point);
  sum = Xyzz<Field>::of_finite(point);
}

template <class Field>
KL_CALLED void add_to(Xyzz<Field>& sum, const Xyzz<Field>& point) {
  if (point.is_infinity()) return;
  if (!sum.is_infinity()) return add_finite(sum, point);
  sum = point;
}

// Multiplies by 2^times.
template <class Field>
KL_CALLED void double_point(Xyzz<Field>& point, int times = 1) {
  KL_NO_UNROLL
  for (; times > 0 && !point.is_infinity(); --times) {
    const Field run = point.y + point.y;
    const Field rise = tangent_rise<Field>(point.x);
    const Field run_squared = square(run);
    const Field run_cubed = run * run_squared;
    const Field first_x = point.x * run_squared;
    const Field x = square(rise) - (first_x + first_x);
    point = {x, cross(rise, first_x - x, point.y, run_cubed), point.zz * run_squared, point.zzz * run_cubed};
  }
}

template <class Field>
KL_CALLED Affine<Field> to_affine(const Xyzz<Field>& point) {
  if (point.is_infinity()) return {};
  const Field over_zzz = inverse(point.zzz);
  return {(point.x * square(point.zz * over_zzz)).reduced(), (point.y * over_zzz).reduced()};
}

template <class Field, int kBits>
KL_INLINE Xyzz<Field> multiple_of(const Affine<Field>& point, const Natural<kBits>& factor) {
  Xyzz<Field> sum{};
  KL_NO_UNROLL
  for (int bit = factor.bit_length() - 1; bit >= 0; --bit) {
    double_point(sum);
    if (factor.bit(bit)) add_to(sum, point);
  }
  return sum;
}

template <class G>
KL_INLINE Affine<typename G::Field> generator() {
  constexpr auto kData = G::kData;
  return {G::element(kData.x).reduced(), G::element(kData.y).reduced()};
}

template <class G>
KL_INLINE typename G::Field y_squared_at(const typename G::Field& x) {
  return square(x) * x + G::b();
}

// Of a finite point of the curve.
template <class G>
KL_CALLED bool is_in_subgroup(const Affine<typename G::Field>& point) {
  constexpr auto kData = G::kData;
  if constexpr (kData.eigenvalue == Natural<128>{}) return true;
  const auto multiple = multiple_of(point, kData.eigenvalue);
  return !multiple.is_infinity() && multiple.x == G::element(kData.map_x) * conjugate(point.x) * multiple.zz &&
         multiple.y == G::element(kData.map_y) * conjugate(point.y) * multiple.zzz;
}

}  // namespace kernlet::msm
