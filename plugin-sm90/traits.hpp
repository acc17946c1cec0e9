// Hopper (H100, H200).
#pragma once

namespace kernlet::recipe {

struct Arch {
  static constexpr bool kAsyncCopy = true;
  static constexpr bool kBulkCopy = true;
  static constexpr bool kWarpReduce = true;
  static constexpr bool kBf16 = true;
  static constexpr bool kFp8 = true;
  static constexpr bool kFp8Mma = false;  // Only its wgmma takes FP8.
  static constexpr int kMmaDepth = 16;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kSharedBytes = 227 * 1024;
};

}  // namespace kernlet::recipe
