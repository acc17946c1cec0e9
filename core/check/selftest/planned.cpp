#include "core/check/selftest/planned.hpp"

namespace kernlet::check {
namespace {

// The struct may be null.
template <class Struct, class... Fields>
void add_fields(Addresses& addresses, const Struct* given, Fields... fields) {
  if (given != nullptr) (addresses.add(&(given->*fields)), ...);
}

}  // namespace

void Addresses::add(const kl_tensor* tensor) {
  if (tensor != nullptr && tensor->dtype != 0) all.push_back(tensor->data);
}

void Addresses::add(std::span<const kl_tensor> tensors) {
  for (const kl_tensor& each : tensors) add(&each);
}

void Addresses::add(const kl_quantized* q) {
  if (q == nullptr) return;
  if (q->format == KL_FORMAT_DENSE) add(&q->view);
  for (const kl_buffer& part : q->parts) {
    if (part.bytes > 0 && q->format != KL_FORMAT_DENSE) all.push_back(part.data);
  }
}

void Addresses::add(std::span<const kl_quantized> weights) {
  for (const kl_quantized& each : weights) add(&each);
}

void Addresses::add(const kl_sparse* matrix) {
  add_fields(*this, matrix, &kl_sparse::offsets, &kl_sparse::indices, &kl_sparse::values, &kl_sparse::scales);
}

void Addresses::add(std::span<const kl_parameter> parameters) {
  for (const kl_parameter& each : parameters) {
    add_fields(*this, &each, &kl_parameter::values, &kl_parameter::gradient, &kl_parameter::first,
               &kl_parameter::first_scales, &kl_parameter::second, &kl_parameter::second_scales, &kl_parameter::step);
  }
}

void Addresses::add(const kl_quantize_options* options) {
  add_fields(*this, options, &kl_quantize_options::table, &kl_quantize_options::importance);
}

void Addresses::add(const kl_matmul_options* options) {
  add_fields(*this, options, &kl_matmul_options::bias, &kl_matmul_options::expert_rows);
}

void Addresses::add(const kl_gated_options* options) {
  add_fields(*this, options, &kl_gated_options::gate_bias, &kl_gated_options::up_bias, &kl_gated_options::down_bias);
}

void Addresses::add(const kl_compress_options* options) { add_fields(*this, options, &kl_compress_options::summary); }

void Addresses::add(const kl_optimize_options* options) {
  add_fields(*this, options, &kl_optimize_options::rate, &kl_optimize_options::skipped);
}

void Addresses::add(const kl_spmm_options* options) { add_fields(*this, options, &kl_spmm_options::b_scales); }

void Addresses::add(const kl_sddmm_options* options) {
  add_fields(*this, options, &kl_sddmm_options::a_scales, &kl_sddmm_options::b_scales);
}

void Addresses::add(const kl_sparse_softmax_options* options) {
  add_fields(*this, options, &kl_sparse_softmax_options::mask, &kl_sparse_softmax_options::column_factors);
}

kl_status launch(const Session& session, kl_plan* plan, const Addresses& addresses, kl_call call) {
  kl::Memory scratch;  // Freeing it waits for the launch.
  if (call.scratch.bytes == 0) {
    kl::check(kl_plan_scratch(plan, &call.scratch.bytes));
    scratch = allocate(session, static_cast<int64_t>(call.scratch.bytes));
    call.scratch.data = scratch.get();
  }
  return kl_plan_launch(plan, addresses.all.data(), std::ssize(addresses.all), &call);
}

}  // namespace kernlet::check
