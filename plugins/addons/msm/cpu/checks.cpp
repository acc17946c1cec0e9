#include "plugins/addons/msm/cpu/checks.hpp"

#include <string>

#include "plugins/addons/msm/jobs.hpp"

namespace kernlet::msm {
namespace {

using std::to_string;

// Keeps the first problem.
class Checker {
 public:
  explicit Checker(const kl_job& job) : job_(JobView(job)), options_(job_.options) {
    in_range("options.curve", options_.curve, KL_MSM_BN254, KL_MSM_BLS12_377,
             "KL_MSM_BN254, KL_MSM_BLS12_381 or KL_MSM_BLS12_377");
    in_range("options.scalars", options_.scalars, 0, KL_MSM_MONTGOMERY_SCALARS, "an encoding of scalars");
    in_range("options.points", options_.points, 0, KL_MSM_EIP, "an encoding of points");
    in_range("options.output", options_.output, 0, KL_MSM_EIP, "an encoding of points");
    in_range("options.window_bits", options_.window_bits, 0, kMostWindowBits, "0 to " + to_string(kMostWindowBits));
    in_range("options.reserved", options_.reserved, 0, 0, "0");
    constexpr uint32_t kContrary = KL_MSM_TRUSTED | KL_MSM_CHECK_SUBGROUP;
    if ((options_.flags & kContrary) == kContrary)
      refuse("options.flags has KL_MSM_TRUSTED and KL_MSM_CHECK_SUBGROUP; expected at most one");
  }

  Checker& scalars(int index) {
    bytes_are_packed("scalars", index);
    in_range("the last axis of scalars", job_.operand(index).shape[kBytes], Scalar::kBytes, Scalar::kBytes, "32 bytes");
    return copies("scalars", index, false);
  }

  Checker& input(int index, bool may_have_copies) {
    points("points", index, options_.points, false);
    if (job_.terms > 1 && job_.operand(index).strides[kTerms] == 0)
      refuse("points has one point for " + to_string(job_.terms) + " terms; expected one for each");
    return copies("points", index, may_have_copies && options_.points == KL_MSM_PREPARED);
  }

  Checker& output(int index) {
    points("output", index, options_.output, true);
    return copies("output", index, options_.output == KL_MSM_PREPARED);
  }

  Checker& generated(int index) {
    in_range("options.output", options_.output, 0, 0, "KL_MSM_MONTGOMERY, which convert turns into the others");
    points("output", index, KL_MSM_MONTGOMERY, false);
    return copies("output", index, false);
  }

  [[nodiscard]] kl_status status(const kl_host& host) const {
    if (problem_.empty()) return KL_OK;
    host.set_error(host.self, problem_.c_str());
    return KL_INVALID;
  }

 private:
  void refuse(const std::string& problem) {
    if (problem_.empty()) problem_ = problem;
  }

  void in_range(const std::string& name, i64 value, i64 least, i64 most, const std::string& expected) {
    if (value < least || value > most) refuse(name + " is " + to_string(value) + "; expected " + expected);
  }

  void bytes_are_packed(const std::string& name, int index) {
    const kl_tensor& tensor = job_.operand(index);
    if (tensor.shape[kBytes] > 1) in_range("the last stride of " + name, tensor.strides[kBytes], 1, 1, "1");
  }

  Checker& copies(const std::string& name, int index, bool is_prepared) {
    in_range("the first of four axes of " + name, job_.operand(index).shape[kCopies], 1,
             is_prepared ? KL_MSM_MOST_COPIES : 1,
             is_prepared ? "1 to " + to_string(KL_MSM_MOST_COPIES) + " copies"
                         : "1, since only prepared points for a sum have copies");
    return *this;
  }

  void points(const std::string& name, int index, int32_t encoding, bool may_have_z) {
    bytes_are_packed(name, index);
    const i64 one = kl_msm_coordinate_bytes(&options_);
    const i64 bytes = job_.operand(index).shape[kBytes];
    const auto one_of = [&](i64 first, i64 second) {
      const std::string lengths = to_string(first) + (second != first ? " or " + to_string(second) : "");
      if (bytes != second)
        in_range("the last axis of " + name, bytes, first, first, lengths + " bytes for this group and encoding");
    };
    if (encoding == KL_MSM_ZCASH && options_.curve == KL_MSM_BN254)
      refuse("Zcash's encoding of " + name +
             " needs three spare bits, and BN254 has two; expected gnark's, arkworks' or the EIPs'");
    if (encoding == KL_MSM_FLAGGED) {
      in_range("the last axis of " + name, bytes, 2 * one + 1, 2 * one + 16,
               to_string(2 * one + 1) + " to " + to_string(2 * one + 16) + " bytes for this group and encoding");
    } else if (encoding == KL_MSM_EIP) {
      const i64 padded = options_.curve == KL_MSM_BN254 ? 2 * one : 2 * one / 48 * 64;
      one_of(padded, padded);
    } else if (encoding >= KL_MSM_ZCASH) {
      one_of(one, 2 * one);
    } else {
      one_of(2 * one, (may_have_z && encoding != KL_MSM_PREPARED ? 3 : 2) * one);
    }
  }

  MsmJob job_;
  const kl_msm_options& options_;
  std::string problem_;
};

}  // namespace

kl_status check_sum(const kl_host* host, const kl_job* whole) {
  return Checker(*whole)
      .scalars(KL_MSM_SUM_SCALARS)
      .input(KL_MSM_SUM_POINTS, true)
      .output(KL_MSM_SUM_OUTPUT)
      .status(*host);
}

kl_status check_convert(const kl_host* host, const kl_job* whole) {
  return Checker(*whole).input(KL_MSM_CONVERT_POINTS, false).output(KL_MSM_CONVERT_OUTPUT).status(*host);
}

kl_status check_generate(const kl_host* host, const kl_job* whole) {
  return Checker(*whole).scalars(KL_MSM_GENERATE_SCALARS).generated(KL_MSM_GENERATE_OUTPUT).status(*host);
}

}  // namespace kernlet::msm
