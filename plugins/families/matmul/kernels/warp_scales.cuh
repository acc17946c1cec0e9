// The scales of a warp's tokens and rows, where the operands are 8-bit codes or scaled copies. Each lane loads one of
// every 32, and shuffles bring them to the accumulators.
#pragma once

#include "plugins/families/matmul/kernels/warp_work.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// For kCount tokens or rows, from `first` on. One past `last` takes its scale. Without a grid the scales are 1.
template <int kCount>
class LaneScales {
 public:
  __device__ __forceinline__ LaneScales(const ScaleGrid& grid, i64 origin, int first, int last) : grid_(grid) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const u32 index = static_cast<u32>(origin) + min(first + i * kWarpSize + ptx::lane_index(), last);
      rows_[i] = grid.values != nullptr ? reinterpret_cast<const u32*>(grid.of_row(index)) : nullptr;
    }
  }

  __device__ __forceinline__ void load(int k_tile) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      bits_[i] = grid_.values != nullptr ? ptx::ld_global_early(rows_[i] + grid_.column_of(k_tile)) : bits_of(1.0F);
  }

  // `eight` is a constant multiple of 8, and `offset` is below 8.
  [[nodiscard]] __device__ __forceinline__ float at(int eight, int offset) const {
    return float_from_bits(__shfl_sync(ptx::kFullMask, bits_[eight / kWarpSize], eight % kWarpSize + offset));
  }

 private:
  static constexpr int kEach = divide_up(kCount, kWarpSize);
  const ScaleGrid& grid_;
  const u32* rows_[kEach];
  u32 bits_[kEach];
};

template <MatmulTile kTile>
struct TokenScales : LaneScales<warp_tokens(kTile)> {
  __device__ __forceinline__ TokenScales(const MatmulArguments& args, const WorkTile& tile,
                                         const WarpPlace<kTile>& place)
      : LaneScales<warp_tokens(kTile)>(args.x_scales, tile.first_token, place.token, tile.tokens - 1) {}

  // Calls visit(slab, group, scales) for each C fragment. The lane's upper and lower row of each slab have `rows`.
  template <int kSlabs, class Visitor>
  __device__ __forceinline__ void for_each_fragment(const float2 (&rows)[kSlabs], const Visitor& visit) const {
#pragma unroll
    for (int group = 0; group < WarpPlace<kTile>::kGroups; ++group) {
      const float first = this->at(group * kMmaTokens, ptx::lane_index() % 4 * 2);
      const float second = this->at(group * kMmaTokens, ptx::lane_index() % 4 * 2 + 1);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        visit(slab, group,
              float4{first * rows[slab].x, second * rows[slab].x, first * rows[slab].y, second * rows[slab].y});
    }
  }
};

__device__ __forceinline__ float4 operator*(const float4& a, const float4& b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator*(const float4& a, float b) { return a * float4{b, b, b, b}; }

}  // namespace kernlet::kernels
