// What the _plan functions share: they name the operation's arguments, which the plan copies.
#pragma once

#include <cstddef>
#include <span>

#include "core/api/boundary.hpp"
#include "core/runtime/plan.hpp"

namespace kernlet {

struct TensorField {
  const char* name;
  size_t offset;
};
#define KL_TENSOR_FIELD(Struct, field) \
  TensorField { #field, offsetof(Struct, field) }

// A pointer that the caller passed, to `count` things. It may be null.
struct Argument {
  enum class Kind : uint8_t { kNumbers, kTensor, kQuantized, kGrowable };

  const char* name;
  const void* data;
  Kind kind;
  size_t bytes;  // Of each.
  int64_t count;
  std::span<const TensorField> fields;
};

template <class T>
struct ArgumentOf : Argument {};

inline ArgumentOf<kl_tensor> argument(const char* name, const kl_tensor* tensors, int64_t count = 1) {
  return {{name, tensors, Argument::Kind::kTensor, sizeof(kl_tensor), count, {}}};
}
inline ArgumentOf<kl_quantized> argument(const char* name, const kl_quantized* q, int64_t count = 1) {
  return {{name, q, Argument::Kind::kQuantized, sizeof(kl_quantized), count, {}}};
}
inline ArgumentOf<int64_t> argument(const char* name, const int64_t* numbers, int64_t count) {
  return {{name, numbers, Argument::Kind::kNumbers, sizeof(int64_t), count, {}}};
}
// A struct that begins with its size, and holds tensors in these fields.
template <class T>
ArgumentOf<T> growable(const char* name, const T* given, std::span<const TensorField> fields = {}, int64_t count = 1) {
  return {{name, given, Argument::Kind::kGrowable, sizeof(T), count, fields}};
}

// Where the copy of an argument starts.
struct CopyOfArgument {
  static constexpr size_t kNull = SIZE_MAX;
  size_t at;

  template <class T>
  [[nodiscard]] const T* in(const std::byte* bytes) const {
    return at != kNull ? reinterpret_cast<const T*>(bytes + at) : nullptr;
  }
};

CopyOfArgument keep(PlanArguments& kept, const Argument& argument);

// What a _plan function takes besides the operation's arguments.
struct PlanRequest {
  const char* function;
  kl_context* context;
  const kl_plan_options* options;
  kl_plan** plan;

  void fulfil(const Provider& provider, PlanArguments arguments, Plan::Operation operation) const;
};

// A whole entry point. `operation` takes a Call and a pointer for each argument, and must own all else that it uses.
template <class Operation, class... T>
kl_status plan_operation(const PlanRequest& request, const Operation& operation, const ArgumentOf<T>&... arguments) {
  return guarded(request.function, [&] {
    required("plan", request.plan) = nullptr;
    PlanArguments kept;
    const std::array<CopyOfArgument, sizeof...(T)> copies = {keep(kept, arguments)...};
    request.fulfil(context_of(request.context).base(), std::move(kept), [=](Call& call, const std::byte* bytes) {
      std::apply([&](auto... copy) { operation(call, copy.template in<T>(bytes)...); }, copies);
    });
  });
}

inline Plan& plan_of(kl_plan* handle) { return required("plan", reinterpret_cast<Plan*>(handle)); }

}  // namespace kernlet
