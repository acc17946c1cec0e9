// What the host passes to the quantization kernels.
#pragma once

#include "core/formats/weights.hpp"
#include "plugins/kernels/tile.hpp"

namespace kernlet::kernels {

// A thread moves dense values in runs of this many bytes, Tile::stages runs each.
constexpr int kRunBytes = 16;

struct QuantizeArguments {
  const void* x;
  Weights q;  // Plain scales.
  Report* report;
  i64 origin;
  bool aligned;  // x is aligned to a run, and the codes to 4 bytes.
};

struct DequantizeArguments {
  Weights q;
  void* y;
  bool aligned;  // y is aligned to a run, and the codes to 4 bytes.
};

struct ScaleArguments {
  const float* scales;
  i64 count;
  u64* sums;
  Weights q;  // For nest_scales only.
};

}  // namespace kernlet::kernels
