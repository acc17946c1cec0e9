#include "core/api/plans.hpp"
#include "plugins/families/matmul/api/layer.hpp"

using namespace kernlet;

namespace {

constexpr TensorField kInGatedOptions[] = {KL_TENSOR_FIELD(kl_gated_options, gate_bias),
                                           KL_TENSOR_FIELD(kl_gated_options, up_bias),
                                           KL_TENSOR_FIELD(kl_gated_options, down_bias)};
constexpr TensorField kInIndexedOptions[] = {KL_TENSOR_FIELD(kl_matmul_options, bias)};

}  // namespace

kl_status kl_matmul_many(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* biases,
                         const kl_tensor* y, int64_t count, const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { run_many(current, begin_many(current, x, w, biases, y, count, options)); });
}

kl_status kl_matmul_many_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w,
                                 const kl_tensor* biases, const kl_tensor* y, int64_t count,
                                 const kl_matmul_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) {
    run_many(current, begin_many(current, x, w, biases, y, count, options));
  });
}

kl_status kl_matmul_many_plan(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* biases,
                              const kl_tensor* y, int64_t count, const kl_matmul_options* options,
                              const kl_plan_options* plan_options, kl_plan** plan) {
  const auto operation = [count](Call& call, const kl_tensor* input, const kl_quantized* weights,
                                 const kl_tensor* added, const kl_tensor* outputs, const kl_matmul_options* kept) {
    run_many(call, begin_many(call, input, weights, added, outputs, count, kept));
  };
  return plan_operation({__func__, context, plan_options, plan}, operation, argument("x", x), argument("w", w, count),
                        argument("biases", biases, count), argument("y", y, count), growable("options", options));
}

kl_status kl_matmul_gated(kl_context* context, const kl_tensor* x, const kl_quantized* gate, const kl_quantized* up,
                          const kl_tensor* y, const kl_gated_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { run_layer(current, begin_gated(current, x, gate, up, y, options)); });
}

kl_status kl_matmul_gated_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* gate,
                                  const kl_quantized* up, const kl_tensor* y, const kl_gated_options* options,
                                  uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { run_layer(current, begin_gated(current, x, gate, up, y, options)); });
}

kl_status kl_matmul_gated_plan(kl_context* context, const kl_tensor* x, const kl_quantized* gate,
                               const kl_quantized* up, const kl_tensor* y, const kl_gated_options* options,
                               const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_operation(
      {__func__, context, plan_options, plan},
      [](Call& call, const auto*... kept) { run_layer(call, begin_gated(call, kept...)); }, argument("x", x),
      argument("gate", gate), argument("up", up), argument("y", y), growable("options", options, kInGatedOptions));
}

kl_status kl_matmul_indexed(kl_context* context, const kl_tensor* x, const kl_tensor* indices, const kl_quantized* w,
                            const kl_tensor* y, const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { run_layer(current, begin_indexed(current, x, indices, w, y, options)); });
}

kl_status kl_matmul_indexed_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                    const kl_quantized* w, const kl_tensor* y, const kl_matmul_options* options,
                                    uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) {
    run_layer(current, begin_indexed(current, x, indices, w, y, options));
  });
}

kl_status kl_matmul_indexed_plan(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                                 const kl_quantized* w, const kl_tensor* y, const kl_matmul_options* options,
                                 const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_operation(
      {__func__, context, plan_options, plan},
      [](Call& call, const auto*... kept) { run_layer(call, begin_indexed(call, kept...)); }, argument("x", x),
      argument("indices", indices), argument("w", w), argument("y", y),
      growable("options", options, kInIndexedOptions));
}

kl_status kl_experts(kl_context* context, const kl_tensor* x, const kl_tensor* indices, const kl_tensor* routing,
                     const kl_quantized* gate, const kl_quantized* up, const kl_quantized* down, const kl_tensor* y,
                     const kl_gated_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) {
    run_layer(current, begin_experts(current, x, indices, routing, gate, up, down, y, options));
  });
}

kl_status kl_experts_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* indices,
                             const kl_tensor* routing, const kl_quantized* gate, const kl_quantized* up,
                             const kl_quantized* down, const kl_tensor* y, const kl_gated_options* options,
                             uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) {
    run_layer(current, begin_experts(current, x, indices, routing, gate, up, down, y, options));
  });
}

kl_status kl_experts_plan(kl_context* context, const kl_tensor* x, const kl_tensor* indices, const kl_tensor* routing,
                          const kl_quantized* gate, const kl_quantized* up, const kl_quantized* down,
                          const kl_tensor* y, const kl_gated_options* options, const kl_plan_options* plan_options,
                          kl_plan** plan) {
  return plan_operation(
      {__func__, context, plan_options, plan},
      [](Call& call, const auto*... kept) { run_layer(call, begin_experts(call, kept...)); }, argument("x", x),
      argument("indices", indices), argument("routing", routing), argument("gate", gate), argument("up", up),
      argument("down", down), argument("y", y), growable("options", options, kInGatedOptions));
}
