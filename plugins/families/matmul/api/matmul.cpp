#include "core/api/boundary.hpp"
#include "core/cpu/backend.hpp"
#include "plugins/families/matmul/api/problem.hpp"

namespace kernlet {
namespace {

// Elsewhere, rounding x would gain no time.
MatmulProblem with_rounding(const Call& call, MatmulProblem problem) {
  const int32_t format = problem.w.format;
  const bool has_integer_kernel = format == KL_FORMAT_Q4_0 || format == KL_FORMAT_Q4_K || format == KL_FORMAT_Q8_0;
  if (has_integer_kernel && !call.is_on_gpu() && !problem.has(KL_MATMUL_TRANSPOSE))
    problem.options.flags |= cpu::kRoundsInput;
  return problem;
}

void matmul(Call& call, const MatmulProblem& problem) {
  if (problem.x_format == 0 || problem.x_format == KL_FORMAT_Q8_0) {
    call.begin(problem.operands(), {"matmul"});
    call.expect_work(work_of(call, problem));
    multiply(call, problem.x_format == 0 ? problem : with_rounding(call, problem));
  } else {
    call.begin(problem.operands(), {"matmul", "find_outliers", "quantize_inputs", "add_outliers"});
    quantize_and_multiply(call, problem);
  }
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_matmul(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                    const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { matmul(current, read_problem(x, w, y, options)); });
}

kl_status kl_matmul_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                            const kl_matmul_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { matmul(current, read_problem(x, w, y, options)); });
}

kl_status kl_matmul_quantized(kl_context* context, const kl_quantized* x, const kl_quantized* w, const kl_tensor* y,
                              const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { matmul(current, read_problem(x, w, y, options)); });
}

kl_status kl_matmul_quantized_scratch(kl_context* context, const kl_quantized* x, const kl_quantized* w,
                                      const kl_tensor* y, const kl_matmul_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { matmul(current, read_problem(x, w, y, options)); });
}
