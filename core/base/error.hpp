// Failures are exceptions inside the library, and statuses at its boundary.
#pragma once

#include <kernlet/kernlet.hpp>

#include "core/base/format.hpp"

namespace kernlet {

using kl::Error;

template <class... Args>
[[noreturn]] void fail(kl_status status, fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw Error(status, format_arguments(pattern, fmt::make_format_args(arguments...)));
}

}  // namespace kernlet
