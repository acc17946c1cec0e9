// Text formatting. fmt's implementation is compiled once, in format.cpp.
#pragma once

#include <fmt/core.h>

#include <string>

namespace kernlet {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

// Not named format: from C++20 on, std::format would compete for any call with a std::string argument.
template <class... Args>
std::string formatted(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return format_arguments(pattern, fmt::make_format_args(arguments...));
}

}  // namespace kernlet
