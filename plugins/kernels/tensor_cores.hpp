// What the tiled kernels of all families share: the sizes of tensor-core operands, TMA's maps, and mbarrier rings.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

constexpr int kKTileBytes = 128;  // Of each row, in one stage of a tiled kernel.
constexpr int kMmaRows = 16;      // The rows of an mma.
constexpr int kWgmmaRows = 64;    // The rows that a warpgroup takes.
constexpr int kWarpgroupThreads = 4 * kWarpSize;

// A CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <int kStages>
struct PipelineBarriers {
  u64 full[kStages];
  u64 empty[kStages];
};

}  // namespace kernlet::kernels
