// What the msm add-on refuses. Selftest checks its results, and test_msm.py holds them to oracles.
#include <kernlet/msm.h>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

kl_msm_options on_curve(int32_t curve, int32_t kl_msm_options::* field = &kl_msm_options::reserved, int32_t value = 0) {
  auto options = sized<kl_msm_options>();
  options.curve = curve;
  options.*field = value;
  return options;
}

// On zeros, which are points at infinity.
std::string outcome_of_sum(const kl::Context& context, const std::array<Shape, 3>& shapes,
                           const kl_msm_options& options) {
  const HostArray arrays[] = {{KL_U8, shapes[0]}, {KL_U8, shapes[1]}, {KL_U8, shapes[2]}};
  const kl_tensor operands[] = {arrays[0].tensor(), arrays[1].tensor(), arrays[2].tensor()};
  return outcome(kl_run(context.get(), KL_MSM_SUM, KL_MSM_SUM_OPERANDS, operands, &options, nullptr));
}

}  // namespace

TEST_CASE("a sum names the operand or the option that does not fit") {
  using Options = kl_msm_options;
  const kl::Context context = create_context({.device = "cpu", .plugin_path = KERNLET_PLUGIN_FOLDER});
  const auto sum = [&](const Shape& scalars, const Shape& points, const Shape& output,
                       const Options& options = on_curve(KL_MSM_BN254)) {
    return outcome_of_sum(context, {scalars, points, output}, options);
  };
  CHECK(sum({5, 32}, {5, 64}, {64}) == "ok");
  CHECK(sum({2, 5, 32}, {5, 64}, {2, 96}) == "ok");
  CHECK(sum({0, 5, 32}, {5, 64}, {0, 64}) == "ok");
  CHECK_THAT(sum({5, 32}, {5, 64}, {64}, on_curve(0)), has("options.curve is 0"));
  CHECK_THAT(sum({5, 31}, {5, 64}, {64}), has("the last axis of scalars is 31; expected 32"));
  CHECK_THAT(sum({5, 32}, {5, 96}, {64}), has("the last axis of points is 96; expected 64 bytes"));
  CHECK_THAT(sum({5, 32}, {4, 64}, {64}), has("points has shape [4, 64]"));
  CHECK_THAT(sum({5, 32}, {1, 64}, {64}), has("points has one point for 5 terms"));
  CHECK_THAT(sum({2, 5, 32}, {5, 64}, {64}), has("output has shape [64]; expected 2 rows"));
  CHECK_THAT(sum({5, 32}, {2, 1, 5, 64}, {64}), has("only prepared points"));
  CHECK_THAT(sum({5, 32}, {65, 1, 5, 64}, {64}, on_curve(KL_MSM_BN254, &Options::points, KL_MSM_PREPARED)),
             has("1 to 64 copies"));
  CHECK_THAT(sum({5, 32}, {5, 32}, {64}, on_curve(KL_MSM_BN254, &Options::points, KL_MSM_ZCASH)),
             has("three spare bits"));
  CHECK_THAT(sum({5, 32}, {5, 64}, {64}, on_curve(KL_MSM_BN254, &Options::window_bits, 24)), has("expected 0 to 23"));
}

TEST_CASE("the copies of prepared points stay within their budget") {
  CHECK(kl_msm_copies(1 << 24, 1000, 999) == 1);
  CHECK(kl_msm_copies(1 << 24, 1000, 5999) == 5);
  CHECK(kl_msm_copies(1 << 24, 1000, UINT64_MAX) == 12);
  CHECK(kl_msm_copies(1 << 16, 1000, UINT64_MAX) == 17);
  CHECK(kl_msm_copies(0, 0, 1000) == 1);
}

}  // namespace kernlet::test
