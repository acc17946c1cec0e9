// Blackwell (B200, RTX 50, GB10). It runs Ada's kernels, and overlaps their launches.
#pragma once

namespace kernlet::recipe {

struct Arch {
  static constexpr bool kAsyncCopy = true;
  static constexpr bool kBulkCopy = false;
  static constexpr bool kWarpReduce = true;
  static constexpr bool kBf16 = true;
  static constexpr bool kFp8 = true;
  static constexpr bool kFp8Mma = true;
  static constexpr int kMmaDepth = 16;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kSharedBytes = 99 * 1024;
};

}  // namespace kernlet::recipe
