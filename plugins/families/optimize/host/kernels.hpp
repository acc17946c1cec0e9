// What the host knows of each optimize kernel.
#pragma once

#include "plugins/families/optimize/kernels/arguments.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

struct OptimizeKernel : KernelInfo {
  kernels::OptimizeTile tile;
};

namespace describe {

KL_DESCRIBE(optimizer_step, OptimizeKernel{kernel_of<Format, T>("optimize"), kTile})

}  // namespace describe
}  // namespace kernlet::plugin
