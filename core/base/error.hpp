// Failures are exceptions inside the library, and statuses at its boundary.
#pragma once

#include <kernlet/status.h>

#include <stdexcept>

#include "core/base/format.hpp"

namespace kernlet {

class Error : public std::runtime_error {
 public:
  Error(kl_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] kl_status status() const { return status_; }

 private:
  kl_status status_;
};

template <class... Args>
[[noreturn]] void fail(kl_status status, fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw Error(status, format_arguments(pattern, fmt::make_format_args(arguments...)));
}

// For users of the C API: turns a failed call back into an exception.
inline void throw_if_failed(kl_status status) {
  if (status != KL_OK) throw Error(status, kl_last_error());
}

}  // namespace kernlet
