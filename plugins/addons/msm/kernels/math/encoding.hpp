// Reads and writes scalars and points in the encodings of kernlet/msm.h.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/math/points.hpp"

namespace kernlet::msm {

template <class G>
KL_INLINE Scalar read_scalar(const u8* bytes, ScalarEncoding encoding) {
  const Scalar stored = load_little_endian<Scalar::kBits>(bytes);
  if (encoding == ScalarEncoding::kBigEndian) return with_bytes_reversed(stored);
  return encoding == ScalarEncoding::kMontgomery ? Fp<typename G::Curve::Order>{stored}.plain() : stored;
}

// Where a point's numbers are in its bytes, and what the top bits of one of them mean.
template <class G>
struct Layout {
  using Field = typename G::Field;
  static constexpr int kDegree = Field::kDegree;
  static constexpr int kNumberBytes = G::Number::kBytes;

  // The flags of each kind of point. kNone matches no bits.
  static constexpr u32 kNone = 1;
  u32 mask = 0;
  u32 infinity = kNone;
  u32 smaller_y = 0;
  u32 larger_y = 0;
  int flagged = -1;  // The number that has them, in the order x.c0, x.c1, y.c0, y.c1.

  bool is_montgomery;
  bool is_compressed;
  bool is_big_endian = false;
  bool has_c1_first = false;
  int padding = 0;  // Before each number.

  KL_INLINE explicit Layout(Form form)
      : is_montgomery(!form.is_serialized() && form.encoding != PointEncoding::kPlain),
        is_compressed(form.bytes == kDegree * kNumberBytes) {
    constexpr Customs kCustoms = G::Curve::kCustoms;
    if (!form.is_serialized()) return;
    if (form.encoding == PointEncoding::kEip) {
      is_big_endian = true;
      has_c1_first = kNumberBytes == 32;
      padding = round_up(kNumberBytes, 32) - kNumberBytes;
    } else if (form.encoding == PointEncoding::kArkworks && !kCustoms.arkworks_is_zcash) {
      set_flags(numbers() - 1, 0xC0, 0x40, 0, 0x80);
    } else {
      is_big_endian = has_c1_first = true;
      if (kCustoms.has_zcash_flags && is_compressed) set_flags(kDegree - 1, 0xE0, 0xC0, 0x80, 0xA0);
      if (kCustoms.has_zcash_flags && !is_compressed) set_flags(kDegree - 1, 0xE0, 0x40, 0, 0);
      if (!kCustoms.has_zcash_flags && is_compressed) set_flags(kDegree - 1, 0xC0, 0x40, 0x80, 0xC0);
      if (!kCustoms.has_zcash_flags && !is_compressed) set_flags(kDegree - 1, 0xC0, kNone, 0, 0);
    }
  }

  KL_INLINE void set_flags(int number, u32 all, u32 of_infinity, u32 of_smaller, u32 of_larger) {
    flagged = number, mask = all, infinity = of_infinity, smaller_y = of_smaller, larger_y = of_larger;
  }
  [[nodiscard]] KL_INLINE int numbers() const { return is_compressed ? kDegree : 2 * kDegree; }
  [[nodiscard]] KL_INLINE int offset_of(int number) const {
    return (has_c1_first ? number ^ (kDegree - 1) : number) * (padding + kNumberBytes) + padding;
  }
};

// Whether y is larger than -y, by c1 first.
template <class Field>
KL_CALLED bool is_larger(Field y) {
  const auto top = select(y.part(Field::kDegree - 1).is_zero(), y.part(0), y.part(Field::kDegree - 1));
  return Modulus<typename Field::Prime>::value() >> 1 < top.plain();
}

template <class Field>
KL_INLINE typename Field::Base& number_of(Affine<Field>& point, int number) {
  return (number < Field::kDegree ? point.x : point.y).part(number % Field::kDegree);
}

// Reads no byte beyond the form's. After a fault, the point holds nothing of use.
template <class G>
KL_INLINE Fault read_point(const u8* bytes, Form form, Checks checks, Affine<typename G::Field>& point) {
  using Base = typename G::Field::Base;
  using Number = typename G::Number;
  const Layout<G> layout(form);
  point = {};
  if (form.encoding == PointEncoding::kFlagged && bytes[sizeof(point)] != 0)
    return bytes[sizeof(point)] == 1 ? Fault::kNone : Fault::kBadFlags;

  u32 flags = 0;
  u32 padding = 0;
  bool is_reduced = true;
  KL_NO_UNROLL
  for (int i = 0; i < layout.numbers(); ++i) {
    const u8* own = bytes + layout.offset_of(i);
    KL_NO_UNROLL
    for (int back = 1; back <= layout.padding; ++back) padding |= own[-back];
    Number number = load_little_endian<Number::kBits>(own);
    if (layout.is_big_endian) number = with_bytes_reversed(number);
    if (i == layout.flagged) {
      flags = number.byte(Number::kBytes - 1) & layout.mask;
      number[Number::kLimbs - 1] ^= Limb{flags} << (kLimbBits - 8);
    }
    is_reduced = is_reduced && number < Base::P::value();
    number_of(point, i) = layout.is_montgomery ? Base{number} : Base::from_plain(number).reduced();
  }
  if (flags == layout.infinity) return is_reduced && point.is_infinity() ? Fault::kNone : Fault::kBadFlags;
  if (padding != 0 || (flags != layout.smaller_y && flags != layout.larger_y)) return Fault::kBadFlags;
  if (!is_reduced) return Fault::kNotReduced;
  if (point.is_infinity() && !layout.is_compressed)
    return layout.infinity == layout.kNone ? Fault::kNone : Fault::kNotOnCurve;
  if (checks == Checks::kNothing && !layout.is_compressed) return Fault::kNone;

  const auto y_squared = y_squared_at<G>(point.x);
  if (layout.is_compressed) {
    const auto root = square_root(y_squared);
    point.y = select(is_larger(root) == (flags == layout.larger_y), root, -root).reduced();
  }
  if (!(square(point.y) == y_squared)) return Fault::kNotOnCurve;
  return checks == Checks::kSubgroup && !is_in_subgroup<G>(point) ? Fault::kNotInSubgroup : Fault::kNone;
}

// Without a point, it writes the bytes that stand for a fault.
template <class G>
KL_CALLED void write_point(u8* bytes, Form form, const Affine<typename G::Field>* given) {
  using Field = typename G::Field;
  using Number = typename G::Number;
  constexpr int kAffineBytes = sizeof(Affine<Field>);
  const Layout<G> layout(form);
  KL_NO_UNROLL
  for (int i = given == nullptr || layout.padding != 0 ? 0 : kAffineBytes; i < form.bytes; ++i)
    bytes[i] = given == nullptr ? 0xFF : 0;
  if (given == nullptr) return;

  Affine<Field> point = *given;
  const bool is_infinity = point.is_infinity();
  const bool has_z = !form.is_serialized() && form.bytes == 3 * sizeof(Field);
  u32 flags = layout.smaller_y != layout.larger_y && is_larger(point.y) ? layout.larger_y : layout.smaller_y;
  if (is_infinity) flags = layout.infinity & layout.mask;
  if (form.encoding == PointEncoding::kFlagged) bytes[kAffineBytes] = is_infinity ? 1 : 0;
  if (has_z) {
    const Number one = layout.is_montgomery ? Field::Base::one().number : Number{1};
    if (is_infinity) point.y = Field::one();
    if (!is_infinity) store_little_endian(bytes + kAffineBytes, one);
  }
  KL_NO_UNROLL
  for (int i = 0; i < layout.numbers(); ++i) {
    Number number = layout.is_montgomery ? number_of(point, i).number : number_of(point, i).plain();
    if (i == layout.flagged) number[Number::kLimbs - 1] |= Limb{flags} << (kLimbBits - 8);
    store_little_endian(bytes + layout.offset_of(i), layout.is_big_endian ? with_bytes_reversed(number) : number);
  }
}

}  // namespace kernlet::msm
