// Reads the add-on's jobs into the kernels' arguments, for the CPU and the plugins alike.
#pragma once

#include <kernlet/msm.h>

#include "core/base/operation.hpp"
#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/math/points.hpp"

namespace kernlet::msm {

static_assert(static_cast<int>(PointEncoding::kEip) == KL_MSM_EIP &&
              static_cast<int>(PointEncoding::kPrepared) == KL_MSM_PREPARED &&
              static_cast<int>(ScalarEncoding::kMontgomery) == KL_MSM_MONTGOMERY_SCALARS &&
              static_cast<int>(Fault::kNotInSubgroup) == KL_MSM_CAUSE_NOT_IN_SUBGROUP);
static_assert(Bn254::kId == KL_MSM_BN254 && Bls381::kId == KL_MSM_BLS12_381 && Bls377::kId == KL_MSM_BLS12_377);

enum Axis : u8 { kCopies, kRows, kTerms, kBytes };
constexpr int kMostWindowBits = 23;

// Calls `work.template operator()<G>()` with the options' group.
template <class Work>
decltype(auto) with_group(const kl_msm_options& options, const Work& work) {
  const auto on = [&]<class Curve>(Curve) -> decltype(auto) {
    if ((options.flags & KL_MSM_G2) != 0) return work.template operator()<Group<Fp2<Curve>>>();
    return work.template operator()<Group<Fp<Curve>>>();
  };
  if (options.curve == KL_MSM_BN254) return on(Bn254{});
  return options.curve == KL_MSM_BLS12_381 ? on(Bls381{}) : on(Bls377{});
}

inline Table table_of(const kl_tensor& tensor) {
  const auto stride = [&](Axis axis) { return tensor.shape[axis] > 1 ? tensor.strides[axis] : 0; };
  return {static_cast<u8*>(tensor.data), stride(kCopies), stride(kRows), stride(kTerms)};
}

inline bool is_aligned_to(const Table& table, i64 bytes) {
  return (static_cast<i64>(reinterpret_cast<uintptr_t>(table.data) % 16) | table.copy_stride | table.row_stride |
          table.term_stride) %
             bytes ==
         0;
}

class MsmJob {
 public:
  using Options = kl_msm_options;

  explicit MsmJob(const JobView& job)
      : options(job.options<MsmJob>()), rows(job.axis(kRows).count), terms(job.axis(kTerms).count), job_(job) {}

  [[nodiscard]] const kl_tensor& operand(int index) const { return job_[TensorSlot{index, ""}]; }
  [[nodiscard]] bool has_every_term() const { return terms == job_.axis(kTerms).whole; }
  [[nodiscard]] bool is_whole() const { return has_every_term() && rows == job_.axis(kRows).whole; }
  [[nodiscard]] int group() const {
    return with_group(options, []<class G>() { return G::kId; });
  }
  [[nodiscard]] int affine_bytes() const { return 2 * static_cast<int>(kl_msm_coordinate_bytes(&options)); }
  [[nodiscard]] ScalarEncoding scalar_encoding() const { return static_cast<ScalarEncoding>(options.scalars); }
  [[nodiscard]] Form form_of(int index, int32_t encoding) const {
    return {static_cast<PointEncoding>(encoding), static_cast<int>(operand(index).shape[kBytes])};
  }

  [[nodiscard]] Checks checks() const {
    if ((options.flags & KL_MSM_TRUSTED) != 0 || options.points == KL_MSM_PREPARED) return Checks::kNothing;
    return options.points >= KL_MSM_ZCASH || (options.flags & KL_MSM_CHECK_SUBGROUP) != 0 ? Checks::kSubgroup
                                                                                          : Checks::kCurve;
  }

  // With no output, and no report.
  [[nodiscard]] ConvertArguments reading(int points) const {
    const kl_extent& all_terms = job_.axis(kTerms);
    return {.input = table_of(operand(points)),
            .output = {},
            .input_form = form_of(points, options.points),
            .output_form = {PointEncoding::kMontgomery, affine_bytes()},
            .checks = checks(),
            .copies = 1,
            .rows = rows,
            .terms = terms,
            .first_index = job_.axis(kRows).first * all_terms.whole + all_terms.first,
            .whole_terms = all_terms.whole,
            .totals = {},
            .sharing_rows = 0,
            .report = nullptr};
  }

  [[nodiscard]] ConvertArguments conversion() const {
    ConvertArguments args = reading(KL_MSM_CONVERT_POINTS);
    args.output = table_of(operand(KL_MSM_CONVERT_OUTPUT));
    args.output_form = form_of(KL_MSM_CONVERT_OUTPUT, options.output);
    args.copies = static_cast<int>(operand(KL_MSM_CONVERT_OUTPUT).shape[kCopies]);
    return args;
  }

  [[nodiscard]] GenerateArguments generation() const {
    return {table_of(operand(KL_MSM_GENERATE_SCALARS)), table_of(operand(KL_MSM_GENERATE_OUTPUT)), scalar_encoding(),
            rows, terms};
  }

  const Options& options;
  const i64 rows;
  const i64 terms;

 private:
  JobView job_;
};

// A piece of a sum, which either adds terms to the totals or finishes them.
class SumJob : public MsmJob {
 public:
  using MsmJob::MsmJob;

  [[nodiscard]] bool finishes() const { return operand(KL_MSM_SUM_OUTPUT).dtype != 0; }
  [[nodiscard]] Table scalars() const { return table_of(operand(KL_MSM_SUM_SCALARS)); }
  [[nodiscard]] Table given_points() const { return table_of(operand(KL_MSM_SUM_POINTS)); }
  [[nodiscard]] int table_copies() const { return static_cast<int>(operand(KL_MSM_SUM_POINTS).shape[kCopies]); }
  [[nodiscard]] i64 point_rows() const { return given_points().row_stride == 0 ? 1 : rows; }
  [[nodiscard]] Totals totals() const {
    const Table table = table_of(operand(KL_MSM_SUM_OPERANDS));
    return {table.data, table.term_stride};
  }
  [[nodiscard]] FinishArguments finishing() const {
    return {totals(), table_of(operand(KL_MSM_SUM_OUTPUT)), form_of(KL_MSM_SUM_OUTPUT, options.output)};
  }

  [[nodiscard]] bool can_read_in_place(i64 alignment) const {
    return (options.points == KL_MSM_MONTGOMERY || options.points == KL_MSM_PREPARED) &&
           is_aligned_to(given_points(), alignment);
  }
  // Otherwise the copies that are used are converted into scratch.
  [[nodiscard]] i64 converted_bytes(const Windows& windows) const {
    return windows.copies * point_rows() * terms * affine_bytes();
  }

  // Calls `convert` for what the points need, and gives the copies that are used. `scratch` is null to read in place.
  template <class Convert>
  Table usable_points(const Windows& windows, u8* scratch, const Convert& convert) const {
    ConvertArguments args = reading(KL_MSM_SUM_POINTS);
    args.rows = point_rows();
    args.totals = totals();
    args.sharing_rows = rows / args.rows;
    args.input.copy_stride *= windows.copy_step;
    if (scratch == nullptr) {
      if (args.checks != Checks::kNothing) convert(args);
      return args.input;
    }
    const i64 row_bytes = terms * affine_bytes();
    const Table converted{scratch, args.rows * row_bytes, args.rows > 1 ? row_bytes : 0, affine_bytes()};
    args.output = converted;
    for (int copy = 0; copy < windows.copies; ++copy) {
      convert(args);
      args.input.data += args.input.copy_stride;
      args.output.data += converted.copy_stride;
    }
    return converted;
  }

  template <class Cost>
  [[nodiscard]] Windows cheapest_windows(const Cost& cost) const {
    const int scalar_bits =
        with_group(options, []<class G>() { return Modulus<typename G::Curve::Order>::kBitLength; });
    Windows best{};
    double least = 0;
    for (int step = 1; step <= table_copies(); ++step) {
      for (int bits = 1; bits <= kMostWindowBits; ++bits) {
        if (options.window_bits != 0 && has_every_term() && bits != options.window_bits) continue;
        const Windows each = Windows::of(bits, table_copies(), step, scalar_bits + 1);
        if (const double own = cost(each); best.bits == 0 || own < least) best = each, least = own;
      }
    }
    return best;
  }
};

// Hands out the parts of a job's scratch.
class ScratchLayout {
 public:
  i64 take(i64 bytes) {
    const i64 offset = size;
    size += round_up<i64>(bytes, 128);
    return offset;
  }

  i64 size = 0;
};

}  // namespace kernlet::msm
