// The operations of the optimize family.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

extern const Operation kOptimize;

}  // namespace kernlet::plugin
