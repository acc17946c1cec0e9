#include <numbers>

#include "plugins/addons/llm/check/cases.hpp"

namespace kernlet::llm {
namespace {

double combined(int combination, double a, double b) {
  const double results[] = {a + b, a - b, a * b, a / b, a * (b + 1)};
  return results[combination];
}

void map_case(const RunCase& run, const std::string& name, const Sample& y, const Sample& x, const Sample& b,
              kl_llm_map_options options, double tolerance) {
  options.size = sizeof(options);
  const double limit = options.limit != 0 ? options.limit : HUGE_VAL;
  const auto wanted = [&](const Index& at) {
    const double value = activation_of(options.function, options.alpha, options.beta, std::min(x.at(at), limit));
    const double result =
        b.exists() ? combined(options.combination, value, std::clamp(b.at(at), -limit, limit)) : value;
    return y.tensor().dtype == KL_I32 ? std::trunc(result) : result;
  };
  run({name, "map", {&y, &x, &b}, &options, {{KL_LLM_MAP_Y, tabulate(y.shape(), wanted)}}, tolerance});
}

void function_cases(const RunCase& run) {
  const Index shape = {1, 2, 3, 68};
  for (int function = 0; function <= KL_LLM_GELU_TANH; ++function) {
    const bool needs_positive = function == KL_LLM_SQRT || function == KL_LLM_LOG;
    // Small outputs are checked apart from large ones, beside which their errors would not show.
    for (const double reach : {0.01, 3.0, 80.0}) {
      const Sample x(shape, {}, uniform(function, needs_positive ? reach / 100 : -reach, reach));
      kl_llm_map_options options{};
      options.function = function;
      options.alpha = function == KL_LLM_CLAMP ? -0.005F : 1.702F;
      options.beta = 0.004F;
      map_case(run, "function " + std::to_string(function) + " up to " + std::to_string(reach), Sample(shape, {}), x,
               {}, options, 1e-6);
    }
  }
}

void combination_cases(const RunCase& run) {
  const Index shape = {2, 3, 37, 300};
  const Sample x(shape, {}, activations(1, 3));
  const Sample others[] = {Sample(shape, {}, uniform(2, 1, 9)), Sample({1, 1, 1, 300}, {KL_F16}, uniform(2, -9, -1)),
                           Sample({2, 1, 37, 1}, {}, uniform(2, 1, 9)),
                           Sample(shape, {.order = kTransposed}, uniform(2, 1, 9)),
                           Sample({1, 3, 1, 300}, {.dtype = KL_BF16, .gap = 3}, uniform(2, 1, 9))};
  for (int combination = 0; combination <= KL_LLM_MULTIPLY_PLUS_ONE; ++combination) {
    kl_llm_map_options options{};
    options.combination = combination;
    map_case(run, "combination " + std::to_string(combination) + " in place", x, x, others[combination], options, 2e-7);
  }

  kl_llm_map_options gate{};
  gate.function = KL_LLM_SILU;
  gate.combination = KL_LLM_MULTIPLY;
  map_case(run, "SwiGLU to bf16", Sample(shape, {KL_BF16}), x, others[0], gate, tolerance_for(KL_BF16, 1e-6));
  gate.combination = KL_LLM_MULTIPLY_PLUS_ONE;
  gate.alpha = 1.702F;
  gate.limit = 7;
  const Sample up(shape, {}, activations(3, 3));
  map_case(run, "gpt-oss's gate, in place of up", up, x, up, gate, 1e-6);
}

void copy_cases(const RunCase& run) {
  for (const Index shape : {Index{2, 3, 5, 64}, Index{1, 1, 33, 7}, Index{3, 2, 1, 1}}) {
    const std::string size = " of " + std::to_string(shape[kLastAxis]) + " columns";
    for (const int32_t from : {KL_F32, KL_F16, KL_BF16, KL_I32}) {
      for (const int32_t to : {KL_F32, KL_F16, KL_BF16, KL_I32}) {
        const Sample x(shape, {.dtype = from, .order = from == to ? kTransposed : kHeadsInsideTokens},
                       activations(4, 100));
        map_case(run, "a cast from " + std::to_string(from) + " to " + std::to_string(to) + size, Sample(shape, {to}),
                 x, {}, {}, from == to ? 0 : tolerance_for(to, 0));
      }
    }
    map_case(run, "a copy of large integers" + size, Sample(shape, {KL_I32}),
             Sample(shape, {KL_I32}, uniform(5, -2e9, 2e9)), {}, {}, 0);
    for (const int32_t dtype : {KL_U8, KL_U16})
      map_case(run, "a copy of bytes" + size, Sample(shape, {.dtype = dtype, .gap = 1}),
               Sample(shape, {dtype}, uniform(6, 0, 255)), {}, {}, 0);
    kl_llm_map_options fill{};
    fill.function = KL_LLM_AFFINE;
    fill.beta = -2.5;
    map_case(run, "a fill" + size, Sample(shape, {.dtype = KL_F16, .gap = 4}), {}, {}, fill, 0);
  }
}

}  // namespace

double activation_of(int function, double alpha, double beta, double x) {
  const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
  switch (function) {
    case KL_LLM_AFFINE: return alpha * x + beta;
    case KL_LLM_CLAMP: return std::clamp(x, alpha, beta);
    case KL_LLM_ABS: return std::abs(x);
    case KL_LLM_SIGN: return x == 0 ? 0 : std::copysign(1, x);
    case KL_LLM_STEP: return x > 0 ? 1 : 0;
    case KL_LLM_SQUARE: return x * x;
    case KL_LLM_SQRT: return std::sqrt(x);
    case KL_LLM_EXP: return std::exp(x);
    case KL_LLM_LOG: return std::log(x);
    case KL_LLM_TANH: return std::tanh(x);
    case KL_LLM_SIGMOID: return sigmoid(x);
    case KL_LLM_SOFTPLUS: return std::log1p(std::exp(x));
    case KL_LLM_RELU: return x < 0 ? alpha * x : x;
    case KL_LLM_ELU: return x > 0 ? x : std::expm1(x);
    case KL_LLM_SILU: return x * sigmoid(alpha != 0 ? alpha * x : x);
    case KL_LLM_GELU: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case KL_LLM_GELU_TANH: return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    default: return x;
  }
}

void elementwise_cases(const RunCase& run) {
  function_cases(run);
  combination_cases(run);
  copy_cases(run);
}

}  // namespace kernlet::llm
