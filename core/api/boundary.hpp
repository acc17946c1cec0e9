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
