// Hopper (H100, H200).
#pragma once

#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::recipe {

struct Arch {
  static constexpr bool kAsyncCopy = true;
  static constexpr bool kBf16 = true;
  static constexpr int kMmaDepth = 16;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kSharedBytes = 227 * 1024;
};

// NOLINTBEGIN(readability-identifier-naming)
constexpr Tile m8_n32_k256_w8_s3_r2{8,32,256,8,3,2};
constexpr Tile m8_n32_k256_w8_s2_r2{8,32,256,8,2,2};
constexpr Tile m8_n32_k256_w16_s2_r1{8,32,256,16,2,1};
constexpr Tile m8_n32_k256_w16_s4_r1{8,32,256,16,4,1};
constexpr Tile m8_n32_k128_w16_s3_r2{8,32,128,16,3,2};
constexpr Tile m8_n64_k256_w8_s3_r2{8,64,256,8,3,2};
constexpr Tile m8_n64_k128_w16_s3_r2{8,64,128,16,3,2};
constexpr Tile m8_n112_k256_w8_s3_r2{8,112,256,8,3,2};
constexpr Tile m8_n112_k256_w16_s3_r1{8,112,256,16,3,1};
constexpr Tile m8_n112_k128_w8_s6_r2{8,112,128,8,6,2};
constexpr Tile m8_n112_k256_w8_s6_r1{8,112,256,8,6,1};
constexpr Tile m16_n32_k256_w8_s3_r2{16,32,256,8,3,2};
constexpr Tile m16_n32_k128_w8_s6_r2{16,32,128,8,6,2};
constexpr Tile m16_n32_k128_w16_s4_r1{16,32,128,16,4,1};
constexpr Tile m16_n32_k256_w16_s3_r1{16,32,256,16,3,1};
constexpr Tile m16_n64_k128_w8_s6_r2{16,64,128,8,6,2};
constexpr Tile m16_n112_k128_w8_s6_r2{16,112,128,8,6,2};
constexpr Tile m16_n112_k128_w16_s6_r1{16,112,128,16,6,1};
constexpr Tile m16_n112_k256_w8_s4_r1{16,112,256,8,4,1};
// NOLINTEND(readability-identifier-naming)

}  // namespace kernlet::recipe
