#include "core/api/plans.hpp"
#include "plugins/families/matmul/api/problem.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet {
namespace {

// Quantizes x to Q8_0 only where the CPU has an integer dot kernel for w's format.
MatmulProblem with_rounding(const Call& call, MatmulProblem problem) {
  const int32_t format = problem.w.format;
  const bool has_integer_kernel = format == KL_FORMAT_Q4_0 || format == KL_FORMAT_Q4_K || format == KL_FORMAT_Q8_0;
  problem.options.rounds_x = has_integer_kernel && !call.is_on_gpu() && !problem.options.transposes;
  return problem;
}

void matmul(Call& call, const MatmulProblem& problem) {
  if (problem.x_format == 0 || problem.x_format == KL_FORMAT_Q8_0) {
    call.begin(problem.operands(), {op::Matmul::kName});
    call.expect_work(work_of(call, problem));
    multiply(call, problem.x_format == 0 ? problem : with_rounding(call, problem));
  } else {
    call.begin(problem.operands(),
               {op::Matmul::kName, op::FindOutliers::kName, op::QuantizeInputs::kName, op::AddOutliers::kName});
    quantize_and_multiply(call, problem);
  }
}

// x is a kl_tensor or a kl_quantized.
template <class X>
kl_status plan_matmul(const PlanRequest& request, const X* x, const kl_quantized* w, const kl_tensor* y,
                      const kl_matmul_options* options) {
  static constexpr TensorField kInOptions[] = {KL_TENSOR_FIELD(kl_matmul_options, bias),
                                               KL_TENSOR_FIELD(kl_matmul_options, expert_rows)};
  return plan_operation(
      request, [](Call& call, const auto*... kept) { matmul(call, read_problem(kept...)); }, argument("x", x),
      argument("w", w), argument("y", y), growable("options", options, kInOptions));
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

kl_status kl_matmul_plan(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                         const kl_matmul_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_matmul({__func__, context, plan_options, plan}, x, w, y, options);
}

kl_status kl_matmul_quantized_plan(kl_context* context, const kl_quantized* x, const kl_quantized* w,
                                   const kl_tensor* y, const kl_matmul_options* options,
                                   const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_matmul({__func__, context, plan_options, plan}, x, w, y, options);
}
