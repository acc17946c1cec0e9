// The operations that a layer of several products needs.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

Operation fused_operation();
Operations routing_operations();

}  // namespace kernlet::plugin
