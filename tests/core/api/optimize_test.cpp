// The moments' maps, and kl_optimize's arguments. The rules are checked by the conformance suite.
#include <cmath>

#include "core/check/optimizer_data.hpp"
#include "core/formats/map8.hpp"
#include "core/formats/optimize/moments.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

using check::HostParameter;

struct Stepped {
  explicit Stepped(int64_t rule = KL_RULE_ADAMW)
      : held(random, KL_F32, 300, rule), options(check::usual_options(rule)) {}

  [[nodiscard]] std::string step() const {
    return outcome(kl_optimize(context.get(), 1, &parameter, &options, nullptr));
  }

  kl::Context context = cpu_context();
  check::Random random{1};
  HostParameter held;
  kl_parameter parameter = held.view();
  kl_optimize_options options;
};

template <class Map>
void check_map() {
  constexpr typename Map::Levels kLevels = Map::levels();
  constexpr typename Map::Binades kBinades = Map::binades();
  for (u32 code = 0; code < optimize::kCodeCount; ++code) CHECK(Map::code_of(kLevels.of[code], 0) == code);
  CHECK(Map::code_of(0.9999999F, -0.5F) == 255);
  CHECK(Map::code_of(1.0000002F, 0.5F) == 255);
  // A share lies between the neighbours of its code.
  for (int step = 0; step < 20000; ++step) {
    const auto share = static_cast<float>(std::pow(0.999, step));
    const u32 code = Map::code_of(share, 0);
    REQUIRE(Map::code_of(share, 0, kBinades) == code);
    REQUIRE((code == 255 || share < kLevels.of[code + 1]));
    REQUIRE(share > kLevels.of[code - 1]);
  }
}

}  // namespace

TEST_CASE("the moments' codes stand for their own levels") {
  check_map<optimize::FirstMap>();
  check_map<optimize::SecondMap>();
  CHECK(optimize::FirstMap::code_of(-1, 0) == 0);
  CHECK(optimize::SecondMap::code_of(1e-30F, 0) == 1);
  CHECK(optimize::FirstMap::code_of(0, 0.5F) == optimize::FirstMap::kZero);
  for (int code = 0; code < optimize::kCodeCount; ++code) {
    const float wanted = Map8::dynamic_level(code);
    CHECK(std::abs(optimize::FirstMap::levels().of[code] - wanted) <= 3e-7 * std::abs(wanted));
  }
}

TEST_CASE("a step that cannot be taken changes no value, and is counted") {
  Stepped stepped;
  int64_t skipped = 0;
  float number = 0;
  stepped.options.skipped = host_tensor(&skipped, KL_I64, {});
  SECTION("step 0") { stepped.parameter.step = host_tensor(&number, KL_F32, {}); }
  SECTION("a NaN rate") {
    number = NAN;
    stepped.options.rate = host_tensor(&number, KL_F32, {});
  }
  SECTION("gradients whose squares overflow") {
    for (int i = 0; i < 300; ++i) stepped.held.arrays[HostParameter::kGradient].set(i, 1e30F);
  }
  const HostParameter before = stepped.held;
  CHECK(stepped.step() == "ok");
  CHECK(skipped == 300);
  CHECK(stepped.held.arrays[HostParameter::kValues].bytes == before.arrays[HostParameter::kValues].bytes);
  for (int i = 0; i < 300; ++i)
    REQUIRE(
        (stepped.held.moment(HostParameter::kFirst, i) == 0 && stepped.held.moment(HostParameter::kSecond, i) == 0));
}

TEST_CASE("a bad optimizer call names its cause, and changes nothing") {
  const std::pair<std::function<void(Stepped&)>, const char*> cases[] = {
      {[](Stepped& s) { s.options.rule = 0; }, "options.rule is 0"},
      {[](Stepped& s) { s.options.step = 0; }, "the first step is 1"},
      {[](Stepped& s) { s.options.beta2 = 1; }, "options.beta2 is 1"},
      {[](Stepped& s) { s.options.learning_rate = NAN; }, "options.learning_rate is nan"},
      {[](Stepped& s) { s.options.epsilon = 0; }, "options.epsilon is 0"},
      {[](Stepped& s) { s.options.flags = KL_OPTIMIZE_NESTEROV; }, "only for KL_RULE_SGD"},
      {[](Stepped& s) { s.options.rule = KL_RULE_LION; }, "parameters[0].second is given"},
      {[](Stepped& s) { s.options.rate = s.parameter.gradient; }, "options.rate has 300 values of f32; expected 1"},
      {[](Stepped& s) { s.parameter.gradient.dtype = KL_F16; }, "gradient has 300 values of f16; expected 300 of f32"},
      {[](Stepped& s) { s.parameter.second_scales = {}; }, "second_scales is missing"},
      {[](Stepped& s) { s.parameter.first_scales.shape[0] = 1; }, "first_scales has 1 values of f32; expected 2"},
      {[](Stepped& s) { s.parameter.second = s.parameter.first; }, "overlaps"},
      {[](Stepped& s) { s.parameter.size = 0; }, "parameters[0].size is 0"},
  };
  for (const auto& [spoil, message] : cases) {
    Stepped stepped;
    const Bytes before = stepped.held.arrays[HostParameter::kValues].bytes;
    spoil(stepped);
    CHECK_THAT(stepped.step(), has(message));
    CHECK(stepped.held.arrays[HostParameter::kValues].bytes == before);
  }
}

TEST_CASE("an array of parameters from a later header is read by its own size") {
  struct Later {
    kl_parameter known;
    int64_t unknown;
  };
  const Stepped one;
  const Stepped other;
  const Stepped alone;
  Later both[] = {{one.parameter, 0}, {other.parameter, 0}};
  both[0].known.size = both[1].known.size = sizeof(Later);
  CHECK(outcome(kl_optimize(one.context.get(), 2, &both[0].known, &one.options, nullptr)) == "ok");
  CHECK(alone.step() == "ok");
  CHECK(other.held.arrays[HostParameter::kValues].bytes == alone.held.arrays[HostParameter::kValues].bytes);
  both[1].unknown = 1;
  CHECK_THAT(outcome(kl_optimize(one.context.get(), 2, &both[0].known, &one.options, nullptr)), has("does not know"));
}

}  // namespace kernlet::test
