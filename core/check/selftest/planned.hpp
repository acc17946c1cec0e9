// Makes a case's call directly, or from a plan if the session says so.
#pragma once

#include <utility>

#include "core/check/session.hpp"

namespace kernlet::check {

// A launch's addresses, gathered from the operation's arguments by the rule of kl_plan_launch.
struct Addresses {
  void add(const kl_tensor* tensor);
  void add(std::span<const kl_tensor> tensors);
  void add(const kl_quantized* q);
  void add(std::span<const kl_quantized> weights);
  void add(const kl_sparse* matrix);
  void add(std::span<const kl_parameter> parameters);
  void add(const kl_quantize_options* options);
  void add(const kl_matmul_options* options);
  void add(const kl_gated_options* options);
  void add(const kl_compress_options* options);
  void add(const kl_optimize_options* options);
  void add(const kl_spmm_options* options);
  void add(const kl_sddmm_options* options);
  void add(const kl_sparse_softmax_options* options);
  // Arguments that hold no tensor.
  void add(const void* /*options*/) {}
  void add(std::nullptr_t) {}
  void add(const char* /*operation*/) {}
  void add(int64_t /*count*/) {}

  std::vector<void*> all;
};

// In scratch of its own, unless the call brings some.
kl_status launch(const Session& session, kl_plan* plan, const Addresses& addresses, kl_call call);

template <class T>
auto as_argument(const T& given) {
  if constexpr (requires { given.data(); }) {
    return given.data();
  } else {
    return given;
  }
}

// `arguments` are those between the context and the call, with a container for an array. The call's kernel is forced.
template <auto kPlan, class... Arguments>
kl_status queue_planned(const Session& session, kl_call call, int64_t split_k, const Arguments&... arguments) {
  auto forced = sized<kl_plan_options>();
  forced.kernel = std::exchange(call.kernel, nullptr);
  forced.split_k = split_k;
  kl_plan* plan = nullptr;
  if (const kl_status status = kPlan(session.context(), as_argument(arguments)..., &forced, &plan); status != KL_OK)
    return status;
  Addresses addresses;
  (addresses.add(arguments), ...);
  return launch(session, kl::Plan(plan).get(), addresses, call);
}

template <auto kCall, auto kPlan, class... Arguments>
kl_status queue(const Session& session, const kl_call& call, const Arguments&... arguments) {
  if (session.uses_plans()) return queue_planned<kPlan>(session, call, 0, arguments...);
  return kCall(session.context(), as_argument(arguments)..., &call);
}

}  // namespace kernlet::check
