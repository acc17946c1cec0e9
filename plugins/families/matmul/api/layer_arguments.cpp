// Checks the arguments of the calls of layers.h.
#include <cmath>

#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "plugins/families/matmul/api/layer.hpp"

namespace kernlet {
namespace {

// What the caller calls a matrix and its parts.
struct Names {
  const char* w;
  const char* view;
  const char* bias;
};
constexpr Names kPlainNames{"w", "w.view", "options.bias"};
constexpr Names kGateNames{"gate", "gate.view", "options.gate_bias"};
constexpr Names kUpNames{"up", "up.view", "options.up_bias"};
constexpr Names kDownNames{"down", "down.view", "options.down_bias"};

constexpr int64_t kAnyLength = -1;

int64_t last_axis(const char* name, const kl_tensor& tensor) {
  if (tensor.rank == 0) fail(KL_INVALID, "{} has shape []; expected at least one axis", name);
  return tensor.shape[tensor.rank - 1];
}

kl_tensor with_last_axis(kl_tensor tensor, int64_t length) {
  tensor.shape[tensor.rank - 1] = length;
  return tensor;
}

// `wanted` is [N, K], or with experts [E, N, K].
Projection read_projection(const Names& names, const kl_quantized* given, const kl_tensor& bias,
                           std::span<const int64_t> wanted) {
  const kl_quantized w = read_weights(names.w, names.view, given);
  const bool has_experts = wanted.size() == 3;
  const auto fits = [](int64_t length, int64_t own) { return length == kAnyLength || length == own; };
  if (!std::ranges::equal(wanted, shape_of(w.view), fits) ||
      (has_experts && (w.view.shape[0] == 0 || w.view.shape[0] > INT32_MAX))) {
    std::string text;
    for (size_t axis = 0; axis < wanted.size(); ++axis) {
      const char* letter = axis + 2 == wanted.size() ? "N" : "E";
      text +=
          formatted("{}{}", axis > 0 ? ", " : "", wanted[axis] == kAnyLength ? letter : std::to_string(wanted[axis]));
    }
    fail(KL_INVALID, "{} has shape {}; expected [{}]{}", names.w, shape_text(shape_of(w.view)), text,
         has_experts ? ", with at least one expert" : "");
  }
  const int64_t rows = w.view.shape[w.view.rank - 2];
  return {as_rows(names.w, w), read_bias(names.bias, bias, has_experts ? w.view.shape[0] : 0, rows), rows};
}

Gate read_gate(const kl_gated_options& options) {
  if (options.activation < KL_ACTIVATION_SILU || options.activation > KL_ACTIVATION_GPT_OSS)
    fail(KL_INVALID, "options.activation is {}; expected a KL_ACTIVATION_ value", options.activation);
  const bool is_gpt_oss = options.activation == KL_ACTIVATION_GPT_OSS;
  if (!std::isfinite(options.alpha) || (options.alpha != 0 && !is_gpt_oss))
    fail(KL_INVALID, "options.alpha is {}; expected 0, or a finite number with KL_ACTIVATION_GPT_OSS", options.alpha);
  if (!(options.limit >= 0)) fail(KL_INVALID, "options.limit is {}; expected 0 or a positive number", options.limit);
  const Gate usual{static_cast<Activation>(options.activation), is_gpt_oss ? 1.702F : 1, is_gpt_oss ? 7 : INFINITY};
  return {usual.activation, options.alpha != 0 ? options.alpha : usual.alpha,
          options.limit != 0 ? options.limit : usual.limit};
}

// Reads the gate and its matrices into `layer`, and gives the length of the activation's rows.
int64_t read_gated(const kl_quantized* gate, const kl_quantized* up, const kl_gated_options& options, int64_t columns,
                   bool has_experts, Layer& layer) {
  layer.gate = read_gate(options);
  layer.is_interleaved = (options.flags & KL_GATED_INTERLEAVED) != 0;
  layer.narrows_x = (options.flags & KL_MATMUL_ROUND_INPUT) != 0;
  layer.x_format = options.x_format;
  int64_t shape[] = {kAnyLength, kAnyLength, columns};
  const auto wanted = std::span(shape).subspan(has_experts ? 0 : 1);
  layer.first = read_projection(kGateNames, gate, options.gate_bias, wanted);
  layer.experts = shape[0] = has_experts ? gate->view.shape[0] : 1;
  shape[1] = layer.first.rows;
  if (up != nullptr) {
    if (layer.is_interleaved) fail(KL_INVALID, "options.flags has KL_GATED_INTERLEAVED, so up must be NULL");
    layer.up = read_projection(kUpNames, up, options.up_bias, wanted);
    return layer.first.rows;
  }
  if (!is_absent(options.up_bias))
    fail(KL_INVALID, "options.up_bias is given, but up is NULL; gate_bias then holds both");
  if (layer.first.rows % 2 != 0)
    fail(KL_INVALID, "gate has {} rows; expected an even number, since up is NULL", layer.first.rows);
  return layer.first.rows / 2;
}

kl_tensor read_indices(const kl_tensor* given) {
  const kl_tensor indices = read_tensor("indices", given);
  if (indices.dtype != KL_I32 && indices.dtype != KL_I64)
    fail(KL_INVALID, "indices.dtype is {}; expected i32 or i64", dtype_name(indices.dtype));
  if (const int64_t slots = last_axis("indices", indices); slots == 0 || slots > INT16_MAX)
    fail(KL_INVALID, "indices has {} choices for each token; expected 1 to {}", slots, INT16_MAX);
  return indices;
}

// Only a bias and the rounding of x go with these calls.
kl_matmul_options read_plain_options(const kl_matmul_options* given, bool takes_bias) {
  const kl_matmul_options options = read_struct("options", given, KL_MATMUL_ROUND_INPUT);
  const char* unwanted = !takes_bias && !is_absent(options.bias) ? "bias"
                         : !is_absent(options.expert_rows)       ? "expert_rows"
                         : options.outlier_threshold != 0        ? "outlier_threshold"
                                                                 : nullptr;
  if (unwanted != nullptr) fail(KL_UNSUPPORTED, "options.{} is set, which this call does not take", unwanted);
  return options;
}

void check_x_format(int32_t x_format, const char* name, const kl_quantized& w) {
  if (x_format != 0 && !allows_fp8_x(x_format, w))
    fail(KL_UNSUPPORTED, "options.x_format is set; this call takes only fp8_e4m3, and {} as int4_grouped or mxfp4",
         name);
}

void begin_layer(Call& call, const Layer& layer) {
  Operands operands = {{"x", Access::kRead, layer.x},
                       {"y", Access::kWrite, layer.y},
                       {"indices", Access::kRead, layer.indices},
                       {"routing", Access::kRead, layer.routing}};
  const auto add = [&](const Names& names, const Projection& matrix) {
    if (!matrix.exists()) return;
    check_x_format(layer.x_format, names.w, matrix.w);
    operands.emplace_back(QuantizedSlot{-1, names.w}, matrix.w);
    operands.emplace_back(names.bias, Access::kRead, matrix.bias);
  };
  add(layer.gate ? kGateNames : kPlainNames, layer.first);
  add(kUpNames, layer.up);
  add(kDownNames, layer.down);
  using namespace op;
  call.begin(operands, {Matmul::kName, ApplyGate::kName, SortChoices::kName, SpreadRows::kName, CombineRows::kName});
}

constexpr uint32_t kGatedFlags = uint32_t{KL_GATED_INTERLEAVED} | KL_MATMUL_ROUND_INPUT;

}  // namespace

Layer begin_gated(Call& call, const kl_tensor* given_x, const kl_quantized* gate, const kl_quantized* up,
                  const kl_tensor* given_y, const kl_gated_options* given) {
  const kl_tensor x = read_float_tensor("x", given_x);
  const kl_tensor y = read_float_tensor("y", given_y);
  const kl_gated_options options = read_struct("options", given, kGatedFlags);
  if (!is_absent(options.down_bias)) fail(KL_INVALID, "options.down_bias is given, which only kl_experts takes");
  Layer layer{};
  const int64_t outputs = read_gated(gate, up, options, last_axis("x", x), false, layer);
  require_same_shape("y", y, "the result", with_last_axis(x, outputs));
  layer.x = as_matrix("x", x);
  layer.y = as_matrix("y", y);
  begin_layer(call, layer);
  return layer;
}

Layer begin_indexed(Call& call, const kl_tensor* given_x, const kl_tensor* given_indices, const kl_quantized* w,
                    const kl_tensor* given_y, const kl_matmul_options* given) {
  const kl_tensor x = read_float_tensor("x", given_x);
  const kl_tensor y = read_float_tensor("y", given_y);
  const kl_tensor indices = read_indices(given_indices);
  const kl_matmul_options options = read_plain_options(given, true);
  Layer layer{};
  layer.first = read_projection(kPlainNames, w, options.bias, std::array{kAnyLength, kAnyLength, last_axis("x", x)});
  Shape each_choice(indices.shape, indices.shape + indices.rank);
  each_choice.push_back(layer.first.rows);
  const auto leading = [](const kl_tensor& tensor) { return std::span(tensor.shape, tensor.rank - 1); };
  if (!std::ranges::equal(leading(x), leading(indices)) && !std::ranges::equal(leading(x), shape_of(indices))) {
    fail(KL_INVALID, "x has shape {}; expected a row for each token or for each choice, since indices has shape {}",
         shape_text(shape_of(x)), shape_text(shape_of(indices)));
  }
  if (!std::ranges::equal(shape_of(y), each_choice))
    fail(KL_INVALID, "y has shape {}; expected {}, a row for each choice", shape_text(shape_of(y)),
         shape_text(each_choice));
  layer.x = as_matrix("x", x);
  layer.y = as_matrix("y", y);
  layer.narrows_x = options.flags != 0;
  layer.x_format = options.x_format;
  layer.indices = as_vector("indices", indices);
  layer.experts = w->view.shape[0];
  begin_layer(call, layer);
  return layer;
}

Layer begin_experts(Call& call, const kl_tensor* given_x, const kl_tensor* given_indices,
                    const kl_tensor* given_routing, const kl_quantized* gate, const kl_quantized* up,
                    const kl_quantized* down, const kl_tensor* given_y, const kl_gated_options* given) {
  const kl_tensor x = read_float_tensor("x", given_x);
  const kl_tensor y = read_float_tensor("y", given_y);
  const kl_tensor indices = read_indices(given_indices);
  const kl_tensor routing = read_float_tensor("routing", given_routing);
  const kl_gated_options options = read_struct("options", given, kGatedFlags);
  Layer layer{};
  const int64_t hidden = read_gated(gate, up, options, last_axis("x", x), true, layer);
  layer.down = read_projection(kDownNames, down, options.down_bias, std::array{layer.experts, kAnyLength, hidden});
  require_same_shape("indices", indices, "a row for each token", with_last_axis(x, last_axis("indices", indices)));
  require_same_shape("routing", routing, "indices", indices);
  require_same_shape("y", y, "the result", with_last_axis(x, layer.down.rows));
  layer.x = as_matrix("x", x);
  layer.y = as_matrix("y", y);
  layer.indices = as_vector("indices", indices);
  layer.routing = as_vector("routing", routing);
  begin_layer(call, layer);
  return layer;
}

std::vector<MatmulProblem> begin_many(Call& call, const kl_tensor* x, const kl_quantized* w, const kl_tensor* biases,
                                      const kl_tensor* y, int64_t count, const kl_matmul_options* given) {
  if (count < 1) fail(KL_INVALID, "count is {}; expected at least 1", count);
  kl_matmul_options options = read_plain_options(given, false);
  options.size = sizeof(options);
  const uint32_t stride = required("w", w).size;
  required("y", y);
  std::vector<MatmulProblem> products;
  std::vector<std::string> names;
  names.reserve(3 * count);  // The operands point into it.
  Operands operands;
  for (int64_t i = 0; i < count; ++i) {
    const auto* own = reinterpret_cast<const kl_quantized*>(reinterpret_cast<const std::byte*>(w) + i * stride);
    if (own->size != stride) fail(KL_INVALID, "w[{}].size is {}; expected {}", i, own->size, stride);
    options.bias = biases != nullptr ? biases[i] : kl_tensor{};
    try {
      check_x_format(options.x_format, "w", read_weights("w", "w.view", own));
      products.push_back(read_problem(x, own, &y[i], &options));
    } catch (const Error& error) {
      fail(error.status(), "in product {}, {}", i, error.what());
    }
    const auto named = [&](const char* array) { return names.emplace_back(formatted("{}[{}]", array, i)).c_str(); };
    operands.emplace_back(QuantizedSlot{-1, named("w")}, products.back().w);
    operands.emplace_back(named("biases"), Access::kRead, products.back().bias);
    operands.emplace_back(named("y"), Access::kWrite, products.back().y);
  }
  operands.emplace_back("x", Access::kRead, products[0].x.view);
  call.begin(operands, {op::Matmul::kName});
  return products;
}

}  // namespace kernlet
