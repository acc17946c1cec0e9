#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"

namespace kernlet {
namespace {

void check_shapes(const kl_tensor& x, const kl_tensor& w, const kl_tensor& y) {
  if (w.rank != 2) fail(KL_INVALID, "w has shape {}; expected a matrix [N, K]", shape_text(shape_of(w)));
  if (x.rank == 0 || x.shape[x.rank - 1] != w.shape[1]) {
    fail(KL_INVALID, "x has shape {}; expected [..., {}], since w has shape {}", shape_text(shape_of(x)), w.shape[1],
         shape_text(shape_of(w)));
  }
  kl_tensor product = x;
  product.shape[x.rank - 1] = w.shape[0];
  require_same_shape("y", y, "the product", product);
}

kl_tensor read_bias(const kl_tensor& given, int64_t rows) {
  if (given.dtype == 0 && given.data == nullptr) return {};
  const kl_tensor bias = read_float_tensor("options.bias", &given);
  if (bias.rank != 1 || bias.shape[0] != rows) {
    fail(KL_INVALID, "options.bias has shape {}; expected [{}], one for each row of w", shape_text(shape_of(bias)),
         rows);
  }
  return as_vector("options.bias", bias);
}

void matmul(Call& call, const kl_tensor* given_x, const kl_quantized* given_w, const kl_tensor* given_y,
            const kl_matmul_options* options) {
  const kl_tensor shaped_x = read_float_tensor("x", given_x);
  const kl_quantized w = read_quantized("w", given_w);
  const kl_tensor shaped_y = read_float_tensor("y", given_y);
  check_shapes(shaped_x, w.view, shaped_y);
  const kl_tensor bias = read_bias(read_struct("options", options).bias, w.view.shape[0]);
  const kl_tensor x = as_matrix("x", shaped_x);
  const kl_tensor y = as_matrix("y", shaped_y);

  // Cut between rows of w and between tokens, never along K, so that no sum is split.
  const Step step{"matmul", {Axis{y.shape[1], cut_step(w)}, Axis{y.shape[0]}}, [&](const Piece& piece) {
                    const auto& [rows, tokens] = piece;
                    return Operands{{"x", Access::kRead, slice(x, tokens, {0, x.shape[1]})},
                                    {"w", Access::kRead, slice(w, rows)},
                                    {"y", Access::kWrite, slice(y, tokens, rows)},
                                    {"options.bias", Access::kRead, slice(bias, rows)}};
                  }};
  call.begin(step.operands(whole_of(step.axes)), {step.operation});
  call.run(step);
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_matmul(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                    const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { matmul(current, x, w, y, options); });
}

kl_status kl_matmul_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                            const kl_matmul_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { matmul(current, x, w, y, options); });
}
