// Checks the arguments of a product.
#include "plugins/families/matmul/api/problem.hpp"

#include <cmath>

#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "core/formats/formats.hpp"

namespace kernlet {
namespace {

constexpr int32_t kScaledColumns = 128;  // Tensor cores add up this many 8-bit products before a scale may change.

bool is_fp8(int32_t format) { return format == KL_FORMAT_FP8_E4M3 || format == KL_FORMAT_FP8_E5M2; }

std::string format_name(int32_t id) {
  std::string name = id == KL_FORMAT_DENSE ? "dense" : formatted("format {}", id);
  with_format(id, [&]<class Format>(Format) { name = Format::kName; });
  return name;
}

kl_tensor read_counts(const kl_tensor& given, const kl_tensor& w) {
  if (is_absent(given)) {
    if (w.rank == 2) return {};
    fail(KL_INVALID, "w has shape {}; expected a matrix [N, K]{}", shape_text(shape_of(w)),
         w.rank == 3 ? ", or options.expert_rows" : "");
  }
  const kl_tensor counts = read_tensor("options.expert_rows", &given);
  if (counts.dtype != KL_I32 && counts.dtype != KL_I64) {
    fail(KL_INVALID, "options.expert_rows.dtype is {}; expected i32 or i64", dtype_name(counts.dtype));
  }
  if (w.rank != 3 || w.shape[0] == 0) {
    fail(KL_INVALID, "w has shape {}; expected [E, N, K] with at least one expert, since options.expert_rows is given",
         shape_text(shape_of(w)));
  }
  if (counts.rank != 1 || counts.shape[0] != w.shape[0]) {
    fail(KL_INVALID, "options.expert_rows has shape {}; expected [{}], a count for each expert",
         shape_text(shape_of(counts)), w.shape[0]);
  }
  return as_vector("options.expert_rows", counts);
}

// Gives the length of y's rows.
int64_t check_shapes(const kl_tensor& x, const kl_tensor& w, const kl_tensor& y, bool transposed) {
  const int64_t summed = w.shape[w.rank - (transposed ? 2 : 1)];
  if (x.rank == 0 || x.shape[x.rank - 1] != summed) {
    fail(KL_INVALID, "x has shape {}; expected [..., {}], since w has shape {}{}", shape_text(shape_of(x)), summed,
         shape_text(shape_of(w)), transposed ? " and is transposed" : "");
  }
  kl_tensor product = x;
  product.shape[x.rank - 1] = w.shape[w.rank - (transposed ? 1 : 2)];
  require_same_shape("y", y, "the product", product);
  return product.shape[x.rank - 1];
}

void check_blocks(const char* name, const kl_quantized& q) {
  if (q.block_size != KL_BLOCK_WHOLE && q.block_size < q.view.shape[1] && q.block_size % kScaledColumns != 0) {
    fail(KL_UNSUPPORTED, "{}.block_size is {}; a product of two FP8 operands takes a multiple of {}, or whole rows",
         name, q.block_size, kScaledColumns);
  }
}

void check_8_bits(const char* name, int32_t x_format, const MatmulProblem& problem) {
  const int32_t w_format = problem.w.format;
  if (!(x_format == KL_FORMAT_INT8 && w_format == KL_FORMAT_INT8) && !(is_fp8(x_format) && is_fp8(w_format))) {
    fail(KL_UNSUPPORTED, "{} is {} and w is {}; expected int8 for both, or FP8 for both{}", name, format_name(x_format),
         format_name(w_format), problem.x_format != 0 ? ", or fp8_e4m3 for int4_grouped or mxfp4" : "");
  }
  if (problem.options.transposes) {
    fail(KL_UNSUPPORTED, "KL_MATMUL_TRANSPOSE would sum over the scales of w, so x cannot be quantized for it");
  }
  check_blocks("w", problem.w);
}

MatmulProblem read_with_input(const kl_quantized& x, const kl_quantized* given_w, const kl_tensor* given_y,
                              const kl_matmul_options* given) {
  const kl_quantized w = read_weights("w", "w.view", given_w);
  const kl_tensor y = read_float_tensor("y", given_y);
  const kl_matmul_options options =
      read_struct("options", given, KL_MATMUL_TRANSPOSE | KL_MATMUL_ACCUMULATE | KL_MATMUL_ROUND_INPUT);
  const kl_tensor counts = read_counts(options.expert_rows, w.view);
  const bool transposes = (options.flags & KL_MATMUL_TRANSPOSE) != 0;
  const int64_t length = check_shapes(x.view, w.view, y, transposes);
  const float threshold = options.outlier_threshold;
  if (threshold != 0 && (options.x_format != KL_FORMAT_INT8 || !(threshold > 0) || std::isinf(threshold))) {
    fail(KL_INVALID, "options.outlier_threshold is {}; expected 0, or a positive number with an x_format of int8",
         threshold);
  }
  return {.x = as_rows("x", x),
          .w = as_rows("w", w),
          .y = as_matrix("y", y),
          .bias = read_bias("options.bias", options.bias, counts.dtype != 0 ? counts.shape[0] : 0, length),
          .counts = counts,
          .options = {.transposes = transposes,
                      .accumulates = (options.flags & KL_MATMUL_ACCUMULATE) != 0,
                      .narrows_x = (options.flags & KL_MATMUL_ROUND_INPUT) != 0},
          .outlier_threshold = threshold,
          .x_format = options.x_format};
}

}  // namespace

bool allows_fp8_x(int32_t x_format, const kl_quantized& w) {
  return x_format == KL_FORMAT_FP8_E4M3 && (w.format == KL_FORMAT_INT4_GROUPED || w.format == KL_FORMAT_MXFP4);
}

kl_quantized as_rows(const char* name, kl_quantized q) {
  if (q.format != KL_FORMAT_DENSE) q.view.strided = 0;
  q.view = as_matrix(name, q.view);
  return q;
}

kl_tensor read_bias(const char* name, const kl_tensor& given, int64_t experts, int64_t length) {
  if (is_absent(given)) return {};
  const kl_tensor bias = read_float_tensor(name, &given);
  const Shape wanted = experts > 0 ? Shape{experts, length} : Shape{length};
  if (!std::ranges::equal(shape_of(bias), wanted)) {
    fail(KL_INVALID, "{} has shape {}; expected {}, one for each output{}", name, shape_text(shape_of(bias)),
         shape_text(wanted), experts > 0 ? " of each expert" : "");
  }
  return as_matrix(name, experts > 0 ? bias : as_vector(name, bias));
}

MatmulProblem read_problem(const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                           const kl_matmul_options* options) {
  MatmulProblem problem = read_with_input(as_weights(read_float_tensor("x", x)), w, y, options);
  problem.options.allows_fp8_x = allows_fp8_x(problem.x_format, problem.w) && !problem.options.transposes;
  if (problem.options.allows_fp8_x) problem.x_format = 0;
  if (problem.x_format != 0 && problem.x_format != KL_FORMAT_Q8_0)
    check_8_bits("options.x_format", problem.x_format, problem);
  return problem;
}

MatmulProblem read_problem(const kl_quantized* x, const kl_quantized* w, const kl_tensor* y,
                           const kl_matmul_options* options) {
  const MatmulProblem problem = read_with_input(read_quantized("x", x), w, y, options);
  if (problem.x_format != 0) fail(KL_INVALID, "options.x_format is set, but x is quantized already");
  check_8_bits("x", problem.x.format, problem);
  check_blocks("x", problem.x);
  if (problem.x.block_rows > 1) {
    fail(KL_UNSUPPORTED, "x.block_rows is {}; expected a scale for each row, or one for all", problem.x.block_rows);
  }
  return problem;
}

Operands MatmulProblem::operands() const {
  using Op = op::Matmul;
  return {{Op::kX, x},
          {Op::kW, w},
          {options.accumulates ? Op::kY.with(Access::kUpdate) : Op::kY, y},
          {Op::kBias, bias},
          {Op::kExpertRows, counts}};
}

MatmulProblem MatmulProblem::of_tokens(Range range) const {
  MatmulProblem part = *this;
  part.first_token += range.begin;
  part.x = slice(x, range);
  part.y = slice(y, range, {0, y.shape[1]});
  return part;
}

}  // namespace kernlet
