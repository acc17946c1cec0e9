#include "core/api/arguments.hpp"
#include "core/api/plans.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet {
namespace {

void dequantize(Call& call, const kl_quantized* given_q, const kl_tensor* given_y,
                const kl_dequantize_options* options) {
  read_struct("options", options);
  const kl_quantized shaped_q = read_quantized("q", given_q);
  const kl_tensor shaped_y = read_float_tensor("y", given_y);
  require_same_shape("y", shaped_y, "q", shaped_q.view);
  const kl_quantized q = flattened(shaped_q);
  const kl_tensor y = as_vector("y", shaped_y);

  using Op = op::Dequantize;
  const Step step{Op::kName, {Axis{y.shape[0], cut_step_in_values(q)}}, [&](const Piece& piece) {
                    return Operands{{Op::kQ, slice_values(q, piece[Op::kWanted])},
                                    {Op::kY, slice(y, piece[Op::kWanted])}};
                  }};
  call.begin(step.operands(whole_of(step.axes)), {step.operation});
  call.run(step);
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_dequantize(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                        const kl_dequantize_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { dequantize(current, q, y, options); });
}

kl_status kl_dequantize_scratch(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                                const kl_dequantize_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { dequantize(current, q, y, options); });
}

kl_status kl_dequantize_plan(kl_context* context, const kl_quantized* q, const kl_tensor* y,
                             const kl_dequantize_options* options, const kl_plan_options* plan_options,
                             kl_plan** plan) {
  return plan_operation({__func__, context, plan_options, plan}, &dequantize, argument("q", q), argument("y", y),
                        growable("options", options));
}
