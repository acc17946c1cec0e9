// Optimizer steps give the bits of the CPU's, and those are held to the rules in float64.
#include <cmath>
#include <deque>

#include "core/check/optimizer_data.hpp"
#include "plugins/families/optimize/check/cases.hpp"

namespace kernlet::check {
namespace {

using Role = HostParameter::Role;

struct StepCase {
  int64_t rule;
  uint32_t flags = 0;
  double dampening = 0;
};

struct ExactStep {
  double value;
  double first;
  double second;
  double tolerance;  // Of the value, before it is rounded to its type.
};

ExactStep exact_step(const kl_optimize_options& o, const HostParameter& before, int64_t i) {
  const bool decays_first = o.rule == KL_RULE_ADAMW || o.rule == KL_RULE_LION;
  const double value = before.arrays[Role::kValues].at(i);
  const double given = ((o.flags & KL_OPTIMIZE_MAXIMIZE) != 0 ? -1.0 : 1.0) * before.arrays[Role::kGradient].at(i);
  const double gradient = given + (decays_first ? 0 : o.weight_decay * value);
  const double first = before.moment(Role::kFirst, i);
  const auto step = static_cast<double>(o.step);
  ExactStep next{value * (decays_first ? 1 - o.learning_rate * o.weight_decay : 1),
                 o.beta1 * first + (1 - o.beta1) * gradient, 0, 1e-3 * o.learning_rate};
  if (o.rule == KL_RULE_SGD) {
    next.first = o.step == 1 ? gradient : o.beta1 * first + (1 - o.dampening) * gradient;
    next.value -=
        o.learning_rate * ((o.flags & KL_OPTIMIZE_NESTEROV) != 0 ? gradient + o.beta1 * next.first : next.first);
  } else if (o.rule == KL_RULE_LION) {
    next.value -= o.learning_rate * std::copysign(1, next.first);
    if (std::abs(next.first) < 1e-8) next.tolerance = 2.1 * o.learning_rate;
    next.first = o.beta2 * first + (1 - o.beta2) * gradient;
  } else {
    next.second = o.beta2 * before.moment(Role::kSecond, i) + (1 - o.beta2) * gradient * gradient;
    const double spread = std::sqrt(next.second / (1 - std::pow(o.beta2, step))) + o.epsilon;
    next.value -= o.learning_rate * next.first / (1 - std::pow(o.beta1, step)) / spread;
    next.tolerance += o.learning_rate * 1e-7 / spread;  // The gradient and the decay may cancel.
  }
  if (std::isfinite(gradient)) return next;
  return {value, first, before.moment(Role::kSecond, i), 0};
}

void expect_right_step(const kl_optimize_options& options, const HostParameter& before, const HostParameter& after) {
  const HostArray& values = after.arrays[Role::kValues];
  const double rounding = values.dtype == KL_F32 ? 0x1p-22 : (values.dtype == KL_F16 ? 0x1p-11 : 0x1p-8);
  for (int64_t i = 0; i < values.count(); ++i) {
    const ExactStep exact = exact_step(options, before, i);
    expect(std::abs(values.at(i) - exact.value) <= exact.tolerance + rounding * std::abs(exact.value),
           "value {} is {}; expected {}", i, values.at(i), exact.value);
    for (const auto& [role, wanted] : {std::pair(Role::kFirst, exact.first), std::pair(Role::kSecond, exact.second)}) {
      // Half of the widest cell.
      const HostArray& scales = after.arrays[role + 1];
      const double allowed =
          scales.dtype == 0 ? 1e-7 : scales.at(i / KL_MOMENT_BLOCK) * (role == Role::kFirst ? 0.0071 : 0.0036);
      expect(std::abs(after.moment(role, i) - wanted) <=
                 allowed + 1e-7 * std::sqrt(exact.second) + (role == Role::kFirst ? 1e-8 : 0),
             "moment {} of value {} is {}; expected {}", role / 2, i, after.moment(role, i), wanted);
    }
  }
}

// Three steps. The second has gradients that are not finite, and the third reads its step and rate from tensors.
void run_steps(Suite& suite, const Session& session, const StepCase& each, const std::vector<int32_t>& dtypes,
               const Shape& counts, const std::string& kernel) {
  Random random(each.rule);
  std::vector<HostParameter> wanted;
  std::vector<std::deque<GuardedArray>> placed(counts.size());
  std::vector<kl_parameter> parameters;
  for (size_t index = 0; index < counts.size(); ++index) {
    const HostParameter& own =
        wanted.emplace_back(random, dtypes[index % dtypes.size()], counts[index], each.rule, index % 5 != 3);
    const Place place = suite.place({.misaligned = index % 4 == 2, .exact = true});
    for (const HostArray& array : own.arrays)
      placed[index].emplace_back(session, place, array.dtype != 0 ? array : HostArray(KL_U8, {0}));
    parameters.push_back(parameter_of(own, [&](size_t role) { return *placed[index][role].tensor(); }));
  }
  const GuardedArray skipped(session, suite.place({}), HostArray(KL_I64, {1}));
  HostArray number(KL_F32, {1});
  number.set(0, 3);
  const GuardedArray third(session, suite.place({}), number);
  number.set(0, 0x1p-7F);
  const GuardedArray rate(session, suite.place({}), number);

  kl_optimize_options options = usual_options(each.rule);
  options.flags = each.flags;
  options.dampening = each.dampening;
  options.learning_rate = number.at(0);
  int64_t spoiled = 0;
  for (; options.step <= 3; ++options.step) {
    for (size_t index = 0; index < counts.size(); ++index) {
      HostArray& gradient = wanted[index].arrays[Role::kGradient];
      for (int64_t i = 0; i < gradient.count(); ++i) {
        const bool is_spoiled = options.step == 2 && i % 97 == 5;
        const float ordinary = random.normal() * std::ldexp(0.1F, -static_cast<int>(random.below(8)));
        gradient.set(i, is_spoiled ? std::array{NAN, INFINITY, -INFINITY}[spoiled++ % 3] : ordinary);
      }
      placed[index][Role::kGradient].write(gradient);
      const HostParameter before = wanted[index];
      const kl_parameter view = wanted[index].view();
      kl::check(kl_optimize(suite.reference(), 1, &view, &options, nullptr));
      expect_right_step(options, before, wanted[index]);
      if (options.step == 3) parameters[index].step = *third.tensor();
    }
    kl_optimize_options given = options;
    given.skipped = *skipped.tensor();
    if (options.step == 3) {
      given.step = 0;
      given.learning_rate = 0;
      given.rate = *rate.tensor();
    }
    const kl_call call = session.call(kernel);
    kl::check(queue<kl_optimize, kl_optimize_plan>(session, call, std::ssize(parameters), parameters, &given));
    session.synchronize();
  }

  for (size_t index = 0; index < counts.size(); ++index) {
    for (size_t role = 0; role < HostParameter::kRoles; ++role) {
      expect_same_bytes(formatted("tensor {} of parameter {}", role, index), placed[index][role].read().bytes,
                        wanted[index].arrays[role].bytes);
    }
  }
  expect_same_bytes("the count of skipped values", skipped.read().bytes, std::as_bytes(std::span(&spoiled, 1)));
}

// One gradient, and none after it, beside busy neighbours. In exact arithmetic the value comes to rest within 7 times
// the rate. These steps also reach the dithered rounding, which the first few lack.
void idle_value_case(Suite& suite, const Session& session, const std::string& kernel) {
  constexpr int64_t kIdle = 16;
  Random random(5);
  HostParameter own(random, KL_F32, KL_MOMENT_BLOCK + 40, KL_RULE_ADAM, true);
  const HostArray start = own.arrays[Role::kValues];
  std::deque<GuardedArray> placed;
  for (const HostArray& array : own.arrays) placed.emplace_back(session, suite.place({}), array);
  const kl_parameter parameter = parameter_of(own, [&](size_t role) { return *placed[role].tensor(); });
  kl_optimize_options options = usual_options(KL_RULE_ADAM);
  options.weight_decay = 0;
  HostArray& gradient = own.arrays[Role::kGradient];
  HostArray at_rest = start;
  for (const kl_call call = session.call(kernel); options.step <= 300; ++options.step) {
    for (int64_t i = 0; i < gradient.count(); ++i)
      gradient.set(i, i % kIdle != 1 ? random.normal() : (options.step == 1 ? 0.01F : 0));
    placed[Role::kGradient].write(gradient);
    const kl_parameter view = own.view();
    kl::check(kl_optimize(suite.reference(), 1, &view, &options, nullptr));
    kl::check(kl_optimize(session.context(), 1, &parameter, &options, &call));
    if (options.step == 250) at_rest = own.arrays[Role::kValues];
  }
  for (size_t role = 0; role < HostParameter::kRoles; ++role)
    expect_same_bytes(formatted("tensor {}", role), placed[role].read().bytes, own.arrays[role].bytes);
  for (int64_t i = 1; i < start.count(); i += kIdle) {
    const float value = own.arrays[Role::kValues].at(i);
    expect(value == at_rest.at(i) && std::abs(value - start.at(i)) < 14 * options.learning_rate,
           "value {} went from {} to {}, and then to {}", i, start.at(i), at_rest.at(i), value);
  }
}

// The step is finite in f32, but not in the values' type.
void overflow_case(Suite& suite, const Session& session, int32_t dtype, float top, const std::string& kernel) {
  Random random(6);
  HostParameter own(random, dtype, 2, KL_RULE_SGD, false);
  own.arrays[Role::kValues].set(0, top);
  own.arrays[Role::kValues].set(1, -top);
  for (const int64_t i : {0, 1}) own.arrays[Role::kGradient].set(i, -top / 300);
  std::deque<GuardedArray> placed;
  for (const HostArray& array : own.arrays)
    placed.emplace_back(session, suite.place({}), array.dtype != 0 ? array : HostArray(KL_U8, {0}));
  const kl_parameter parameter = parameter_of(own, [&](size_t role) { return *placed[role].tensor(); });
  const GuardedArray skipped(session, suite.place({}), HostArray(KL_I64, {1}));
  kl_optimize_options options = usual_options(KL_RULE_SGD);
  options.weight_decay = 0;
  options.learning_rate = 1;
  options.skipped = *skipped.tensor();
  const kl_call call = session.call(kernel);
  kl::check(kl_optimize(session.context(), 1, &parameter, &options, &call));
  const HostArray values = placed[Role::kValues].read();
  expect(values.at(0) == top && values.at(1) > -top, "the values are {} and {}", values.at(0), values.at(1));
  const int64_t one = 1;
  expect_same_bytes("the count of skipped values", skipped.read().bytes, std::as_bytes(std::span(&one, 1)));
}

}  // namespace

void optimize_cases(Suite& suite, const Session& session) {
  const StepCase cases[] = {{KL_RULE_ADAMW},
                            {KL_RULE_ADAM, KL_OPTIMIZE_MAXIMIZE},
                            {KL_RULE_LION},
                            {KL_RULE_SGD, KL_OPTIMIZE_NESTEROV},
                            {KL_RULE_SGD, 0, 0.25}};
  const Shape counts = {1, 17000, 777, 300, 0, 256, 8};
  for (const StepCase& each : cases) {
    for (const int32_t dtype : kFloatTypes) {
      suite.run_on_each(session.kernels("optimize"),
                        formatted("rule {} with flags {} on {}", each.rule, each.flags, dtype_name(dtype)),
                        [&](const std::string& kernel) { run_steps(suite, session, each, {dtype}, counts, kernel); });
    }
  }
  suite.run_on_each(session.kernels("optimize"), "a value whose gradient has stopped",
                    [&](const std::string& kernel) { idle_value_case(suite, session, kernel); });
  for (const auto& each : {std::pair{+KL_F16, 65504.0F}, std::pair{+KL_BF16, 0x1.fep127F}}) {
    suite.run_on_each(
        session.kernels("optimize"), formatted("a step that overflows {}", dtype_name(each.first)),
        [&](const std::string& kernel) { overflow_case(suite, session, each.first, each.second, kernel); });
  }
  // More than a launch holds of each type, and one that a small limit cuts.
  Shape many(170, 40);
  many[6] = 70001;
  suite.run("many parameters of three types",
            [&] { run_steps(suite, session, cases[0], {KL_BF16, KL_F32, KL_F16}, many, ""); });
}

}  // namespace kernlet::check
