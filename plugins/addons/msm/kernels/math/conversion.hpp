// One point of the operations convert and generate, and the end of one sum, on any backend.
#pragma once

#include "plugins/addons/msm/kernels/math/encoding.hpp"

namespace kernlet::msm {

// `report` takes a fault and its index.
template <class G, class Report>
KL_INLINE void convert_point(const ConvertArguments& args, i64 row, i64 term, const Report& report) {
  using Point = Xyzz<typename G::Field>;
  Affine<typename G::Field> point;
  const Fault fault = read_point<G>(args.input.at(row, term), args.input_form, args.checks, point);
  if (fault != Fault::kNone) report(fault, args.first_index + row * args.whole_terms + term);
  if (args.output.data == nullptr) return;
  KL_NO_UNROLL
  for (int copy = 0; copy < args.copies; ++copy) {
    if (copy > 0 && fault == Fault::kNone && !point.is_infinity()) {
      Point multiple = Point::of_finite(point);
      double_point(multiple, bits_of_each_copy(args.copies));
      point = to_affine(multiple);
    }
    write_point<G>(args.output.at(row, term, copy), args.output_form, fault == Fault::kNone ? &point : nullptr);
  }
}

template <class G>
KL_INLINE void generate_point(const GenerateArguments& args, i64 row, i64 term) {
  const auto point = to_affine(multiple_of(generator<G>(), read_scalar<G>(args.scalars.at(row, term), args.encoding)));
  write_point<G>(args.output.at(row, term), {PointEncoding::kMontgomery, sizeof(point)}, &point);
}

template <class G>
KL_INLINE void write_sum(const FinishArguments& args, i64 row, const Affine<typename G::Field>& point) {
  const bool has_fault = args.totals.of<Xyzz<typename G::Field>>(row).has_fault != 0;
  write_point<G>(args.output.at(0, row), args.form, has_fault ? nullptr : &point);
}

}  // namespace kernlet::msm
