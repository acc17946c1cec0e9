// The groups and tiles that the rows name.
#pragma once

#include "plugins/addons/msm/kernels/arguments.hpp"
#include "plugins/addons/msm/kernels/math/curves.hpp"
#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::kernels {

struct MsmTile {
  int warps;
  int blocks_per_sm;
  bool inlines = false;  // Its loop's products, if they fit the instruction cache.

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// A thread's index in the grid.
#ifdef __CUDACC__
__device__ __forceinline__ u32 grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
#endif

}  // namespace kernlet::kernels

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using bn254_g1 = msm::Group<msm::Fp<msm::Bn254>>;
using bn254_g2 = msm::Group<msm::Fp2<msm::Bn254>>;
using bls12_381_g1 = msm::Group<msm::Fp<msm::Bls381>>;
using bls12_381_g2 = msm::Group<msm::Fp2<msm::Bls381>>;
using bls12_377_g1 = msm::Group<msm::Fp<msm::Bls377>>;
using bls12_377_g2 = msm::Group<msm::Fp2<msm::Bls377>>;

// The warps of a block, and the blocks of a multiprocessor, which decide a thread's registers.
constexpr kernels::MsmTile w2x4{2, 4};
constexpr kernels::MsmTile w4x2{4, 2};
constexpr kernels::MsmTile w4x3{4, 3};
constexpr kernels::MsmTile w4x4{4, 4};
constexpr kernels::MsmTile w4x3_inlined{4, 3, true};
constexpr kernels::MsmTile w4x4_inlined{4, 4, true};
constexpr kernels::MsmTile w8x1{8, 1};
constexpr kernels::MsmTile w8x4{8, 4};
constexpr kernels::MsmTile w12x1{12, 1};
constexpr kernels::MsmTile w16x1{16, 1};
constexpr kernels::MsmTile w16x2{16, 2};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
