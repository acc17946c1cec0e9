// Hopper (H100, H200).
#pragma once

// The kernels that only this chip has.
#ifdef __CUDACC__
#include "plugin-sm90/matmul/tiles.cuh"
#endif

namespace kernlet::recipe {

struct Arch {
  static constexpr bool kAsyncCopy = true;
  static constexpr bool kBf16 = true;
  static constexpr int kMmaDepth = 16;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kSharedBytes = 227 * 1024;
};

}  // namespace kernlet::recipe
