// In place of module.cuh, where KL_BUILD_ is followed by one kernel's name.
#pragma once

#include "plugins/kernels/module.cuh"

#undef KL_ROW
#define KL_ROW(module, kernel, decoder, type, tile) \
  KL_CHOOSE(KL_BUILD_##kernel##_##decoder##_##type##_##tile, KL_SKIP_KERNEL, ~)(kernel, decoder, type, tile)
