// What the entry points of the core share.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/base/c_interface.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/call.hpp"

namespace kernlet {

inline Context& context_of(kl_context* handle) { return required("context", reinterpret_cast<Context*>(handle)); }

kl_call read_call(const kl_call* given);

// An operation's own function and its _scratch function. `operation` takes a Call.
template <class Operation>
void run_on(const Provider& provider, Context& context, const kl_call* given, const Operation& operation) {
  const kl_call settings = read_call(given);
  Call call(context, provider.backend(), settings, {settings.kernel, nullptr, 0});
  operation(call);
  call.finish();
}

template <class Operation>
void measure_on(const Provider& provider, Context& context, uint64_t* bytes, const Operation& operation) {
  uint64_t& result = required("bytes", bytes);
  Call call(context, provider.backend());
  operation(call);
  result = call.measured_scratch();
}

// The same as whole entry points, for an operation of a base family.
template <class Operation>
kl_status run_operation(const char* function, kl_context* context, const kl_call* settings,
                        const Operation& operation) {
  return guarded(function, [&] { run_on(context_of(context).base(), context_of(context), settings, operation); });
}

template <class Operation>
kl_status measure_operation(const char* function, kl_context* context, uint64_t* bytes, const Operation& operation) {
  return guarded(function, [&] { measure_on(context_of(context).base(), context_of(context), bytes, operation); });
}

}  // namespace kernlet
