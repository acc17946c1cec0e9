// Everything that the loader knows, for kl_describe and `kernlet doctor`.
#pragma once

#include "core/base/settings.hpp"
#include "loader/machine.hpp"

namespace kernlet {

// JSON. It creates no CUDA context and runs no plugin.
std::string describe_machine(const Machine& machine, const Settings& settings);

}  // namespace kernlet
