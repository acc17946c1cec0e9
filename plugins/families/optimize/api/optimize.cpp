#include <cmath>
#include <utility>

#include "core/api/arguments.hpp"
#include "core/api/plans.hpp"
#include "core/formats/optimize/rules.hpp"
#include "plugins/families/optimize/operations.hpp"

namespace kernlet {
namespace {

using namespace optimize;

static_assert(kBlock == KL_MOMENT_BLOCK && KL_OPTIMIZE_MAXIMIZE == 1 && KL_OPTIMIZE_NESTEROV == 2);
static_assert(Rule{KL_RULE_ADAM} == Rule::kAdam && Rule{KL_RULE_ADAMW} == Rule::kAdamW &&
              Rule{KL_RULE_LION} == Rule::kLion && Rule{KL_RULE_SGD} == Rule::kSgd);

using Op = op::Optimize;

// Its tensors as vectors, in the slots of the first parameter.
struct Parameter {
  std::vector<std::string> names;
  Operands operands;

  [[nodiscard]] const kl_tensor& values() const { return operands.front().value.view; }
  [[nodiscard]] int64_t count() const { return values().shape[0]; }
};

// Absent if it has no type and no data.
kl_tensor read_optional(const char* name, const kl_tensor& given, int64_t count, std::initializer_list<int32_t> types) {
  if (given.dtype == 0 && given.data == nullptr) return {};
  const kl_tensor vector = as_vector(name, read_tensor(name, &given));
  if (std::ranges::count(types, vector.dtype) == 0 || vector.shape[0] != count) {
    std::string expected;
    for (const int32_t type : types) expected += (expected.empty() ? "" : " or ") + dtype_name(type);
    fail(KL_INVALID, "{} has {} values of {}; expected {} of {}", name, vector.shape[0], dtype_name(vector.dtype),
         count, expected);
  }
  return vector;
}

// Checks all of the options but their tensors.
kl_optimize_options read_hyperparameters(const kl_optimize_options* given) {
  const kl_optimize_options options =
      read_struct("options", &required("options", given), KL_OPTIMIZE_MAXIMIZE | KL_OPTIMIZE_NESTEROV);
  if (options.rule < KL_RULE_ADAM || options.rule > KL_RULE_SGD) {
    fail(options.rule > 0 ? KL_UNSUPPORTED : KL_INVALID, "options.rule is {}; expected a KL_RULE_ value", options.rule);
  }
  const auto check_below = [](const char* name, double value, double limit) {
    if (value >= 0 && value < limit) return;
    fail(KL_INVALID, "options.{} is {}; expected at least 0 and less than {}", name, value, limit);
  };
  constexpr double kLarge = 1e30;
  check_below("learning_rate", options.learning_rate, kLarge);
  check_below("beta1", options.beta1, 1);
  check_below("beta2", options.beta2, 1);
  check_below("epsilon", options.epsilon, kLarge);
  check_below("weight_decay", options.weight_decay, kLarge);
  check_below("dampening", options.dampening, 1);
  if (optimize::Settings::of(options).has_second() && options.epsilon < 1 / kLarge)
    fail(KL_INVALID, "options.epsilon is {}; Adam divides by it, so expected at least {}", options.epsilon, 1 / kLarge);
  if (options.rule != KL_RULE_SGD && (options.dampening != 0 || (options.flags & KL_OPTIMIZE_NESTEROV) != 0))
    fail(KL_INVALID, "options.dampening and KL_OPTIMIZE_NESTEROV are only for KL_RULE_SGD");
  return options;
}

kl_optimize_options read_options(const kl_optimize_options* given) {
  kl_optimize_options options = read_hyperparameters(given);
  options.rate = read_optional("options.rate", options.rate, 1, {KL_F32, KL_F64});
  options.skipped = read_optional("options.skipped", options.skipped, 1, {KL_I64});
  return options;
}

Parameter read_parameter(int64_t index, const kl_parameter* stored, const kl_optimize_options& options) {
  const std::string name = formatted("parameters[{}]", index);
  const kl_parameter given = read_struct(name.c_str(), stored);
  Parameter parameter;
  parameter.names.reserve(Op::kTensorsInParameter);  // The operands point into them.
  const auto named = [&](const TensorSlot& slot) {
    return slot.named(parameter.names.emplace_back(name + '.' + slot.name).c_str());
  };
  const TensorSlot values = named(Op::kValues);
  parameter.operands.emplace_back(values, as_vector(values.name, read_float_tensor(values.name, &given.values)));

  const auto read = [&](const TensorSlot& slot, const kl_tensor& tensor, bool is_needed, int64_t count,
                        std::initializer_list<int32_t> types) {
    const TensorSlot own = named(slot);
    if (!is_needed && tensor.dtype != 0) fail(KL_INVALID, "{} is given, but this rule or state has none", own.name);
    parameter.operands.emplace_back(own, read_optional(own.name, tensor, count, types));
    if (is_needed && tensor.dtype == 0) fail(KL_INVALID, "{} is missing", own.name);
  };
  const int64_t count = parameter.count();
  const int64_t blocks = divide_up<int64_t>(count, kBlock);
  const bool has_second = optimize::Settings::of(options).has_second();
  const bool is_coded = given.first.dtype == KL_U8;
  const bool has_step = given.step.dtype != 0;
  read(Op::kGradient, given.gradient, true, count, {given.values.dtype});
  read(Op::kFirst, given.first, true, count, {KL_U8, KL_F32});
  read(Op::kFirstScales, given.first_scales, is_coded, blocks, {KL_F32});
  read(Op::kSecond, given.second, has_second, count, {given.first.dtype});
  read(Op::kSecondScales, given.second_scales, has_second && is_coded, blocks, {KL_F32});
  read(Op::kStep, given.step, has_step, 1, {KL_F32, KL_I32, KL_I64});
  if (!has_step && options.step < 1)
    fail(KL_INVALID, "options.step is {} and {} has none of its own; the first step is 1", options.step, name);
  return parameter;
}

// As the job's parameter of that number.
void append(Operands& operands, int number, const Parameter& parameter, Range values) {
  const Range blocks{values.begin / kBlock, divide_up<int64_t>(values.end, kBlock)};
  for (const Operand& whole : parameter.operands) {
    const bool has_scales = whole.index == Op::kFirstScales.index || whole.index == Op::kSecondScales.index;
    const Range own = whole.index == Op::kStep.index ? Range{0, 1} : (has_scales ? blocks : values);
    operands.emplace_back(Op::of_parameter(number, {whole.index, whole.name, whole.access}),
                          slice(whole.value.view, own));
  }
}

void step_all(Call& call, int64_t count, const kl_parameter* given, const kl_optimize_options* given_options) {
  kl_optimize_options options = read_options(given_options);
  if (count < 0) fail(KL_INVALID, "count is {}; expected the number of parameters", count);
  std::vector<Parameter> parameters;
  for (int64_t index = 0; index < count; ++index) {
    const uint32_t size = required("parameters", given).size;
    const auto* stored = reinterpret_cast<const kl_parameter*>(reinterpret_cast<const char*>(given) + index * size);
    if (stored->size != size) fail(KL_INVALID, "parameters[{}].size is {}; expected {}", index, stored->size, size);
    Parameter parameter = read_parameter(index, stored, options);
    if (parameter.count() > 0) parameters.push_back(std::move(parameter));
  }
  const Operands shared = {{Op::kRate, std::exchange(options.rate, {})},
                           {Op::kSkipped, std::exchange(options.skipped, {})}};
  const auto operands_of = [&](int32_t dtype) {
    Operands operands = shared;
    operands.reserve(shared.size() + parameters.size() * Op::kTensorsInParameter);
    int number = 0;
    for (const Parameter& each : parameters) {
      if (dtype == 0 || each.values().dtype == dtype) append(operands, number++, each, {0, each.count()});
    }
    return operands;
  };
  call.begin(operands_of(0), {Op::kName});

  if (call.is_on_gpu() && !call.is_staged()) {
    for (const int32_t dtype : {KL_F32, KL_F16, KL_BF16}) {
      if (std::ranges::none_of(parameters, [&](const Parameter& each) { return each.values().dtype == dtype; }))
        continue;
      call.run({.operation = Op::kName,
                .axes = {},
                .operands = [&](const Piece&) { return operands_of(dtype); },
                .options = &options});
    }
    return;
  }
  int64_t work = 0;
  for (const Parameter& each : parameters) work += each.count();
  call.expect_work(work);
  for (const Parameter& each : parameters) {
    const auto operands = [&](const Piece& piece) {
      Operands own = shared;
      append(own, 0, each, piece[0]);
      return own;
    };
    call.run({.operation = Op::kName, .axes = {Axis{each.count(), kBlock}}, .operands = operands, .options = &options});
  }
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_optimize(kl_context* context, int64_t count, const kl_parameter* parameters,
                      const kl_optimize_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { step_all(current, count, parameters, options); });
}

kl_status kl_optimize_plan(kl_context* context, int64_t count, const kl_parameter* parameters,
                           const kl_optimize_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  static constexpr TensorField kInParameter[] = {
      KL_TENSOR_FIELD(kl_parameter, values), KL_TENSOR_FIELD(kl_parameter, gradient),
      KL_TENSOR_FIELD(kl_parameter, first),  KL_TENSOR_FIELD(kl_parameter, first_scales),
      KL_TENSOR_FIELD(kl_parameter, second), KL_TENSOR_FIELD(kl_parameter, second_scales),
      KL_TENSOR_FIELD(kl_parameter, step)};
  static constexpr TensorField kInOptions[] = {KL_TENSOR_FIELD(kl_optimize_options, rate),
                                               KL_TENSOR_FIELD(kl_optimize_options, skipped)};
  return plan_operation(
      {__func__, context, plan_options, plan},
      [count](Call& call, const auto*... kept) { step_all(call, count, kept...); },
      growable("parameters", parameters, kInParameter, count), growable("options", options, kInOptions));
}

kl_status kl_optimize_launch(kl_plan* plan, void* const* addresses, int64_t count, const kl_optimize_options* options,
                             const kl_call* call) {
  return guarded(__func__, [&] {
    Plan& own = plan_of(plan);
    if (own.function() != "kl_optimize_plan")
      fail(KL_INVALID, "plan is from {}; expected one from kl_optimize_plan", own.function());
    const auto& planned = *static_cast<const kl_optimize_options*>(own.options());
    kl_optimize_options numbers = read_hyperparameters(options);
    numbers.rate = numbers.skipped = {};
    if (numbers.rule != planned.rule)
      fail(KL_INVALID, "options.rule is {}; expected the plan's, {}", numbers.rule, planned.rule);
    if (numbers.step < 1 && planned.step >= 1)
      fail(KL_INVALID, "options.step is {}; the first step is 1", numbers.step);
    own.launch(addresses, count, read_call(call), {&numbers, offsetof(kl_optimize_options, rate)});
  });
}
