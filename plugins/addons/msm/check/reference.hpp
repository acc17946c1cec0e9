// The plain reference of the conformance cases. Points are known small multiples of one point, so a sum is a single
// multiple of it, by a number that needs no arithmetic of the curve's.
#pragma once

#include <span>
#include <vector>

#include "plugins/addons/msm/kernels/math/encoding.hpp"

namespace kernlet::msm {

using Bytes = std::vector<u8>;

// One group, behind bytes, so that the cases are compiled once.
class Reference {
 public:
  using Factor = Natural<384>;
  static constexpr int kMostMultiple = 40;

  Reference() = default;
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  virtual ~Reference() = default;

  // (plus - minus) times the generator, or with `is_stray` a point of the curve that is outside the subgroup if any is.
  [[nodiscard]] virtual Bytes multiple(bool is_stray, const Factor& plus, const Factor& minus, Form form) const = 0;
  // The same from a table, for a factor of at most kMostMultiple either way.
  [[nodiscard]] virtual Bytes small_multiple(bool is_stray, int factor, Form form) const = 0;
  // The plain value of a scalar's bytes.
  [[nodiscard]] virtual Scalar value_of(const u8* scalar, ScalarEncoding encoding) const = 0;
  [[nodiscard]] virtual Scalar order() const = 0;
};

template <class G>
class ReferenceOf final : public Reference {
 public:
  using Field = typename G::Field;

  ReferenceOf() {
    Affine<Field> stray{Field::one(), {}};
    do {
      stray.x = (stray.x + Field::one() + Field::one()).reduced();
      stray.y = square_root(y_squared_at<G>(stray.x)).reduced();
    } while (!(square(stray.y) == y_squared_at<G>(stray.x)));
    for (const bool is_stray : {false, true}) {
      Xyzz<Field> sum{};
      for (Affine<Field>& each : table_[is_stray ? 1 : 0]) {
        each = to_affine(sum);
        add_to(sum, is_stray ? stray : generator<G>());
      }
    }
  }

  [[nodiscard]] Bytes multiple(bool is_stray, const Factor& plus, const Factor& minus, Form form) const override {
    const bool is_negative = plus < minus;
    Factor size = is_negative ? minus : plus;
    subtract_from(size, is_negative ? plus : minus);
    return encoded(to_affine(multiple_of(table_[is_stray ? 1 : 0][1], size)), is_negative, form);
  }

  [[nodiscard]] Bytes small_multiple(bool is_stray, int factor, Form form) const override {
    return encoded(table_[is_stray ? 1 : 0][factor < 0 ? -factor : factor], factor < 0, form);
  }

  [[nodiscard]] Scalar value_of(const u8* scalar, ScalarEncoding encoding) const override {
    return read_scalar<G>(scalar, encoding);
  }

  [[nodiscard]] Scalar order() const override { return G::Curve::Order::value(); }

 private:
  static Bytes encoded(Affine<Field> point, bool negates, Form form) {
    if (negates) point.y = (-point.y).reduced();
    Bytes bytes(form.bytes);
    write_point<G>(bytes.data(), form, &point);
    return bytes;
  }

  Affine<Field> table_[2][kMostMultiple + 1];
};

}  // namespace kernlet::msm
