#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

Operation attention_operation();

}  // namespace kernlet::plugin
