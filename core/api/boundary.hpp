// The edge of the C API: exceptions become statuses, and the caller's structs become ours.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/call.hpp"

namespace kernlet {

// Call it in a handler. Stores the exception's message as this thread's, and gives its status.
kl_status report_current_exception(const char* function) noexcept;

template <class Body>
kl_status guarded(const char* function, const Body& body) noexcept {
  try {
    body();
    return KL_OK;
  } catch (...) {
    return report_current_exception(function);
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) fail(KL_INVALID, "{} is NULL", name);
  return *pointer;
}

inline Context& context_of(kl_context* handle) { return required("context", reinterpret_cast<Context*>(handle)); }

// Checks the size and the flags that begin every growable struct, and copies the part that `known_size` covers.
void read_growable(const char* name, const void* given, void* copy, uint32_t known_size, uint32_t known_flags);

// A null pointer gives the defaults.
template <class T>
T read_struct(const char* name, const T* given, uint32_t known_flags = 0) {
  T copy{};
  if (given != nullptr) read_growable(name, given, &copy, sizeof(T), known_flags);
  copy.size = sizeof(T);
  return copy;
}

kl_call read_call(const kl_call* given);

// The two entry points of an operation. `operation` takes a Call.
template <class Operation>
kl_status run_operation(const char* function, kl_context* context, const kl_call* settings,
                        const Operation& operation) {
  return guarded(function, [&] {
    Call call(context_of(context), read_call(settings), Call::Mode::kRun);
    operation(call);
    call.finish();
  });
}

template <class Operation>
kl_status measure_operation(const char* function, kl_context* context, uint64_t* bytes, const Operation& operation) {
  return guarded(function, [&] {
    uint64_t& result = required("bytes", bytes);
    Call call(context_of(context), read_call(nullptr), Call::Mode::kMeasure);
    operation(call);
    result = call.measured_scratch();
  });
}

}  // namespace kernlet
