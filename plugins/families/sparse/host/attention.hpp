// The softmax of sparse rows, and attention in one kernel.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

Operation softmax_operation();
Operation attention_operation();

}  // namespace kernlet::plugin
