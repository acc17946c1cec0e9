// What the host knows of each kernel. These need only the operation that they serve. A family whose host code must know
// more derives its own struct from KernelInfo.
#pragma once

#include "plugins/host/recipe.hpp"

namespace kernlet::plugin::describe {

KL_DESCRIBE(add, kernel_of<Format, T>("add"))
KL_DESCRIBE(rms_norm, kernel_of<Format, T>("rms_norm"))

}  // namespace kernlet::plugin::describe
