// Owners for the C API's objects, and its statuses as exceptions. It needs C++17. Everything else is the C API.
#ifndef KERNLET_KERNLET_HPP
#define KERNLET_KERNLET_HPP

#include <kernlet/kernlet.h>

#include <array>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

namespace kl {

class Error : public std::runtime_error {
 public:
  Error(kl_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] kl_status status() const { return status_; }

 private:
  kl_status status_;
};

inline void check(kl_status status) {
  if (status != KL_OK) throw Error(status, kl_last_error());
}

// Copies share one context, and so does everything that is made from it.
class Context {
 public:
  explicit Context(const kl_context_options* options = nullptr) {
    kl_context* context = nullptr;
    check(kl_context_create(options, &context));
    context_.reset(context, kl_context_destroy);
  }

  // Takes over a context that kl_context_create has made. With NULL it holds none.
  static Context adopt(kl_context* context) { return {context, Adopted{}}; }

  [[nodiscard]] kl_context* get() const { return context_.get(); }

  // `tensor`, as it would be where the context computes, with no data.
  [[nodiscard]] kl_tensor on_device(kl_tensor tensor) const {
    check(kl_context_device(get(), &tensor.device, &tensor.device_id));
    tensor.data = nullptr;
    return tensor;
  }

 private:
  struct Adopted {};
  Context(kl_context* context, Adopted /*tag*/) : context_(context, kl_context_destroy) {}

  std::shared_ptr<kl_context> context_;
};

namespace detail {

template <kl_status (*kRelease)(kl_context*, void*)>
struct Release {
  std::optional<Context> context;  // An empty owner has none, and must not create one.
  void operator()(void* owned) const {
    if (context) kRelease(context->get(), owned);
  }
};

struct DestroyPlan {
  std::optional<Context> context;  // make_plan sets it, since a launch needs the context.
  void operator()(kl_plan* plan) const { kl_plan_destroy(plan); }
};

}  // namespace detail

using Memory = std::unique_ptr<void, detail::Release<kl_free>>;
using Stream = std::unique_ptr<void, detail::Release<kl_stream_destroy>>;
using Plan = std::unique_ptr<kl_plan, detail::DestroyPlan>;

inline Memory allocate(const Context& context, int32_t device, uint64_t bytes) {
  void* data = nullptr;
  check(kl_allocate(context.get(), device, bytes, &data));
  return {data, {context}};
}

inline Stream make_stream(const Context& context) {
  void* stream = nullptr;
  check(kl_stream_create(context.get(), &stream));
  return {stream, {context}};
}

// `planner` is an operation's _plan function, and `arguments` are those between its context and its result:
// make_plan(context, kl_matmul_plan, &x, &w, &y, nullptr, nullptr).
template <class Planner, class... Arguments>
Plan make_plan(const Context& context, Planner planner, Arguments... arguments) {
  kl_plan* plan = nullptr;
  check(planner(context.get(), arguments..., &plan));
  return {plan, {context}};
}

// A quantized tensor that owns its parts, on the device of its view.
class Quantized {
 public:
  // `choices` are as for kl_quantized_init.
  Quantized(const Context& context, const kl_quantized& choices, const char* format) : description_(choices) {
    check(kl_quantized_init(&description_, format));
    for (size_t role = 0; role < parts_.size(); ++role) {
      parts_[role] = allocate(context, description_.view.device, description_.parts[role].bytes);
      description_.parts[role].data = parts_[role].get();
    }
  }

  [[nodiscard]] const kl_quantized* get() const { return &description_; }

 private:
  kl_quantized description_;
  std::array<std::shared_ptr<void>, KL_MAX_PARTS> parts_;
};

}  // namespace kl

#endif
