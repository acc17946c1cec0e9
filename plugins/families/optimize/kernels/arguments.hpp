// What the host passes to the optimizers' kernel.
#pragma once

#include "core/formats/optimize/rules.hpp"
#include "plugins/families/optimize/kernels/tile.hpp"

namespace kernlet::kernels {

struct ParameterTensors {
  void* values;
  const void* gradient;
  void* moments[2];
  float* scales[2];  // Null if the moments are f32.
  const void* step;
  i64 count;
  u32 first_block;  // The parameter's first thread block in the grid.
  int step_dtype;
};

// A launch takes as many parameters as fit the 4 KiB of a kernel's arguments.
struct OptimizeArguments {
  static constexpr int kMostParameters = 55;

  optimize::Settings settings;
  const void* rate;
  u64* skipped;
  int rate_dtype;
  int count;
  ParameterTensors parameters[kMostParameters];
};
static_assert(sizeof(OptimizeArguments) <= 4096);

// The values that one thread block takes.
KL_PORTABLE constexpr int values_in_block(const OptimizeTile& tile) {
  return tile.warps * tile.moment_blocks_per_warp * optimize::kBlock;
}

}  // namespace kernlet::kernels
