// What the host library declares to the core.
#include "plugins/addons/msm/check/cases.hpp"
#include "plugins/addons/msm/cpu/checks.hpp"
#include "plugins/addons/msm/cpu/kernels.hpp"

namespace kernlet::msm {
namespace {

constexpr uint32_t kOwnForm = 1 << kCopies | 1 << kBytes;
constexpr uint32_t kEveryAxis = 15;

constexpr kl_operand_declaration bytes_named(const char* name, uint32_t access = KL_READ, uint32_t own_axes = 0,
                                             uint32_t flags = 0) {
  return {name, access, flags, own_axes, 0, {KL_U8}};
}

constexpr kl_operand_declaration kSumOperands[] = {bytes_named("scalars"),
                                                   bytes_named("points", KL_READ, kOwnForm, KL_OPERAND_BROADCAST),
                                                   bytes_named("output", KL_WRITE, kEveryAxis)};
constexpr kl_operand_declaration kConvertOperands[] = {bytes_named("points"),
                                                       bytes_named("output", KL_WRITE, kOwnForm)};
constexpr kl_operand_declaration kGenerateOperands[] = {bytes_named("scalars"),
                                                        bytes_named("output", KL_WRITE, kOwnForm)};

// For the watchdog. `products` are for each point, which is as many elements of the work as its first operand has
// bytes.
int64_t depth_of(const kl_job& whole, int64_t products) {
  const MsmJob job{JobView(whole)};
  const int64_t limbs = job.affine_bytes() / 8;
  return products * 4 * limbs * limbs / whole.axes[kBytes].whole;
}

int64_t products_to_read(const kl_job& whole) {
  const MsmJob job{JobView(whole)};
  return job.checks() == Checks::kSubgroup || job.options.points >= KL_MSM_ZCASH ? 2400 : 4;
}

const char* fault_text(int32_t cause) {
  switch (cause) {
    case KL_MSM_CAUSE_BAD_FLAGS: return "point # has flags or padding that its encoding does not allow";
    case KL_MSM_CAUSE_NOT_REDUCED: return "point # has a coordinate that is not below the modulus";
    case KL_MSM_CAUSE_NOT_ON_CURVE: return "point # is not on the curve";
    case KL_MSM_CAUSE_NOT_IN_SUBGROUP: return "point # is on the curve, but not in the subgroup";
    default: return nullptr;
  }
}

template <size_t kCount>
constexpr kl_declaration declared(const char* name, const kl_operand_declaration (&operands)[kCount],
                                  decltype(kl_declaration::check) check, decltype(kl_declaration::run) run,
                                  decltype(kl_declaration::depth) depth) {
  kl_declaration operation{};
  operation.name = name;
  operation.operands = operands;
  operation.operand_count = kCount;
  operation.uncut_axes = 1 << kBytes;
  operation.options_bytes = sizeof(kl_msm_options);
  operation.known_flags = KL_MSM_G2 | KL_MSM_TRUSTED | KL_MSM_CHECK_SUBGROUP;
  operation.check = check;
  operation.run = run;
  operation.depth = depth;
  operation.fault_text = fault_text;
  return operation;
}

constexpr kl_declaration declared_sum() {
  kl_declaration sum = declared("sum", kSumOperands, check_sum, run_sum,
                                [](const kl_job* whole) { return depth_of(*whole, 240 + products_to_read(*whole)); });
  sum.scratch = scratch_of_sum;
  sum.total_bytes = [](const kl_job* whole) -> uint64_t {
    return with_group(MsmJob(JobView(*whole)).options,
                      []<class G>() { return sizeof(Total<Xyzz<typename G::Field>>); });
  };
  sum.most_scratch = uint64_t{8} << 30;  // It holds 2^24 terms, and keeps a piece's counts within 32 bits.
  return sum;
}

constexpr kl_declaration kOperations[] = {
    declared_sum(),
    declared("convert", kConvertOperands, check_convert, run_convert,
             [](const kl_job* whole) {
               const int64_t copies = MsmJob(JobView(*whole)).operand(KL_MSM_CONVERT_OUTPUT).shape[kCopies];
               return depth_of(*whole, products_to_read(*whole) + (copies > 1 ? 2400 + 100 * copies : 0));
             }),
    declared("generate", kGenerateOperands, check_generate, run_generate,
             [](const kl_job* whole) { return depth_of(*whole, 4000); }),
};

constexpr kl_addon kAddon = {kOperations, std::size(kOperations), run_cases};

}  // namespace
}  // namespace kernlet::msm

extern "C" const kl_addon* kl_addon_entry(uint32_t core_abi) {
  return core_abi == KL_PLUGIN_ABI ? &kernlet::msm::kAddon : nullptr;
}
