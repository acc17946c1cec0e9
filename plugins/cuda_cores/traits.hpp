// The CUDA cores alone, for Pascal (GTX 10) and Volta (V100).
#pragma once

namespace kernlet::recipe {

struct Arch {
  static constexpr bool kAsyncCopy = false;
  static constexpr bool kBulkCopy = false;
  static constexpr bool kWarpReduce = false;
  static constexpr bool kBf16 = false;
  static constexpr bool kFp8 = false;
  static constexpr bool kFp8Mma = false;
  static constexpr int kMmaDepth = 0;  // It has no mma.
  static constexpr bool kDependentLaunch = false;
  static constexpr int kSharedBytes = 48 * 1024;
};

}  // namespace kernlet::recipe
