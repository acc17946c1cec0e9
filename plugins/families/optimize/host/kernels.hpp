// What the host knows of each optimize kernel.
#pragma once

#include "plugins/families/optimize/kernels/arguments.hpp"
#include "plugins/families/optimize/operations.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

struct OptimizeKernel : KernelInfo {
  kernels::OptimizeTile tile;
};

namespace describe {

KL_DESCRIBE(optimizer_step, OptimizeKernel{kernel_of<Format, T>(op::Optimize::kName), kTile})

}  // namespace describe
}  // namespace kernlet::plugin
