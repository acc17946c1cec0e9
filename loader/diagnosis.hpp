// Everything that the loader knows, for kl_describe and `kernlet doctor`.
#pragma once

#include "core/base/settings.hpp"

namespace kernlet {

// JSON. It creates no CUDA context and runs no plugin.
std::string describe_system(const Settings& settings);

}  // namespace kernlet
