// A checked product, and the ways to run one.
#pragma once

#include "core/runtime/call.hpp"
#include "plugins/families/matmul/operations.hpp"

namespace kernlet {

// Every operand is a matrix. The experts' weights follow each other in `w`, and each has a row of the bias.
struct MatmulProblem {
  kl_quantized x;
  kl_quantized w;
  kl_tensor y;
  kl_tensor bias;
  kl_tensor counts;
  op::Matmul::Options options;
  float outlier_threshold;
  int32_t x_format;  // To quantize x to, or 0.
  // The counts are for `all_tokens`, of which x and y hold some from `first_token` on.
  int64_t first_token = 0;
  int64_t all_tokens = y.shape[0];

  [[nodiscard]] int64_t tokens() const { return y.shape[0]; }
  [[nodiscard]] bool has_experts() const { return counts.dtype != 0; }
  [[nodiscard]] Operands operands() const;

  // The same product for fewer tokens.
  [[nodiscard]] MatmulProblem of_tokens(Range range) const;
};

inline bool is_absent(const kl_tensor& tensor) { return tensor.dtype == 0 && tensor.data == nullptr; }

// Whether the x_format is the one that these 4-bit weights may be multiplied by.
bool allows_fp8_x(int32_t x_format, const kl_quantized& w);

// With its leading axes merged.
kl_quantized as_rows(const char* name, kl_quantized q);

// As a matrix with a row for each expert. `experts` is 0 if there are none.
kl_tensor read_bias(const char* name, const kl_tensor& given, int64_t experts, int64_t length);

// x is dense, or 8-bit codes.
MatmulProblem read_problem(const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                           const kl_matmul_options* options);
MatmulProblem read_problem(const kl_quantized* x, const kl_quantized* w, const kl_tensor* y,
                           const kl_matmul_options* options);

// Runs op::Matmul, or with `outliers` op::AddOutliers.
void multiply(Call& call, const MatmulProblem& problem, const kl_tensor& outliers = {});

// The sum of its steps' sizes.
int64_t work_of(const Call& call, const MatmulProblem& problem);

// For a product with an x_format.
void quantize_and_multiply(Call& call, const MatmulProblem& problem);

}  // namespace kernlet
