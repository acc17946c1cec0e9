// Ampere (A100, A10, RTX 30).
#pragma once

namespace kernlet::recipe {

struct Arch {
  static constexpr bool kAsyncCopy = true;
  static constexpr bool kBulkCopy = false;
  static constexpr bool kWarpReduce = true;
  static constexpr bool kBf16 = true;
  static constexpr bool kFp8 = false;
  static constexpr bool kFp8Mma = false;
  static constexpr int kMmaDepth = 16;
  static constexpr bool kDependentLaunch = false;
  static constexpr int kSharedBytes = 163 * 1024;
};

}  // namespace kernlet::recipe
