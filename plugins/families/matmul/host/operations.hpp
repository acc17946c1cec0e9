// The operations of the matmul family.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

extern const Operation kMatmul;
extern const Operation kAddOutliers;

}  // namespace kernlet::plugin
