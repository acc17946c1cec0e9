// Reads part of a shared library without running it.
#pragma once

#include <string>
#include <string_view>

#include "core/base/descriptor.hpp"

namespace kernlet {

// The contents of a small section, or an empty string if there is none of that name. Throws, with the reason, unless
// the file is a whole shared library for this system: loading one that is cut short can kill the process.
std::string read_library_section(const Descriptor& library, std::string_view name);

}  // namespace kernlet
