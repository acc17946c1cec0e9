// What the tiled kernels of all families share: the sizes of tensor-core operands, tensor maps, and mbarriers.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

constexpr int kKTileBytes = 128;  // A k-tile is this much of K in each row: the width of TMA's widest swizzle.
constexpr int kMmaRows = 16;      // The rows of an mma's A operand, its M.
constexpr int kWgmmaRows = 64;    // The rows of a wgmma's A operand.
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// A CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The mbarriers of a pipeline. plugin-sm90/pipeline.cuh says how they are used.
template <int kStages>
struct PipelineBarriers {
  u64 full[kStages];
  u64 empty[kStages];
};

}  // namespace kernlet::kernels
