// Quantizes to a format whose scale follows from a block's extremes. A team of threads takes a block, a run of 32
// values for each thread. If the block has more runs than that, the team reads the rest a second time, from the
// cache.
#pragma once

#include "plugins/families/quantize/kernels/coders.cuh"
#include "plugins/families/quantize/kernels/input.cuh"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::quantize {

using Arguments = QuantizeArguments;

// Reduces the extremes over a team. The whole thread block must call it. Unless the format has zero points, only the
// larger extreme is kept.
template <class Format, QuantizeTile kTile>
__device__ __forceinline__ Extremes reduce_over_team(Extremes own, int team) {
  const auto reduce_lanes = [](const Extremes& each, int lanes) -> Extremes {
    if constexpr ((Format::kRules.flags & kZeroPoints) == 0) {
      return {ptx::shfl_reduce_max(each.largest(), lanes), 0};
    } else {
      return {ptx::shfl_reduce_max(each.above, lanes), ptx::shfl_reduce_max(each.below, lanes)};
    }
  };
  own = reduce_lanes(own, team);
  if (team <= kWarpSize) return own;
  __shared__ Extremes of_warp[kTile.warps];
  const int warp = ptx::warp_index();
  if (ptx::lane_index() == 0) of_warp[warp] = own;
  __syncthreads();
  const int warps = team / kWarpSize;
  return reduce_lanes(of_warp[(warp & -warps) + (ptx::lane_index() & (warps - 1))], warps);
}

// Where a run of a block lies.
struct RunPosition {
  i64 row;
  i64 column;
  int length;  // 0 outside the tensor.

  __device__ __forceinline__ RunPosition(const Arguments& a, i64 block, int run) {
    const i64 block_row = block < a.q.blocks_per_row ? 0 : block / a.q.blocks_per_row;
    const int down = run < a.row_runs ? 0 : run / a.row_runs;
    row = block_row * a.q.block_rows + down;
    column = (block - block_row * a.q.blocks_per_row) * a.q.block_columns + i64{run - down * a.row_runs} * kRunLength;
    const bool inside = run < a.block_runs && row < a.q.rows && column < a.q.columns;
    length = inside ? static_cast<int>(lesser<i64>(a.q.columns - column, kRunLength)) : 0;
  }

  __device__ __forceinline__ void load(const Arguments& a, RunValues& values) const {
    load_values(a.x, a.x_dtype, row * a.x_stride + column, length, values);
  }
};

// Outliers do not count for the scale, and their columns are encoded as zeros.
template <class Format>
constexpr bool kSkipsOutliers = requires { &Format::outliers_in; };

template <class Format>
__device__ __forceinline__ Extremes extremes_of(const Arguments& a, const RunPosition& position, RunValues& values) {
  if constexpr (kSkipsOutliers<Format>) {
    if (a.outliers != nullptr && position.length > 0 && a.outliers[position.column / kRunLength] != 0)
      Format::clear(values, Format::outliers_in(values, a.threshold));
  }
  return Extremes::of(values);
}

template <class Format>
__device__ __forceinline__ void encode(const Arguments& a, const Coder<Format>& coder, const Scaling& scaling,
                                       bool is_faulty, const RunPosition& position, RunValues& values) {
  if (position.length == 0) return;
  if constexpr (kSkipsOutliers<Format>) {
    if (const u32 columns = a.outliers != nullptr ? a.outliers[position.column / kRunLength] : 0; columns != 0)
      Format::clear(values, columns);
  }
  Format::store_run(a.q, position.row, position.column, position.length,
                    encode_run<Format>(scaling, values, [&](float value) { return coder(scaling, value); }));
  if (is_faulty) report_value(a, position.row, position.column, position.length, Format::limit(a.q));
}

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr bool kMayBeLarge = Format::kRules.blocks == Blocks::kRuns || Format::kRules.default_block == kWhole;
  static_assert(kTile.threads() * kRunLength >= kLargestFlatBlock, "the other formats' blocks must fit a team");
  // PDL: only this variant is launched to overlap the kernel before it, find_outliers.
  if constexpr (kSkipsOutliers<Format>) ptx::griddep_wait<Arch>();
  const int team = 1 << a.team_shift;
  const int member = threadIdx.x & (team - 1);
  const i64 block = (static_cast<i64>(blockIdx.x) * kTile.threads() + threadIdx.x) >> a.team_shift;
  const auto for_each_further_run = [&](const auto& visit) {
#pragma unroll 1
    for (int run = member + team; kMayBeLarge && run < a.block_runs; run += team) {
      const RunPosition position(a, block, run);
      RunValues values;
      position.load(a, values);
      visit(position, values);
    }
  };

  // Find the block's extremes. The thread's own run is loaded last, and stays in registers.
  Extremes extremes{};
  for_each_further_run([&](const RunPosition& position, RunValues& values) {
    extremes.merge(extremes_of<Format>(a, position, values));
  });
  const RunPosition own(a, block, member);
  RunValues values;
  own.load(a, values);
  const Coder<Format> coder(a);
  extremes.merge(extremes_of<Format>(a, own, values));
  extremes = reduce_over_team<Format, kTile>(extremes, team);
  if (block >= a.blocks) return;

  // Store the scale, and encode.
  if (Format::kRules.default_block_rows != 0 && a.q.one_scale) extremes = {bits_of(*a.given), 0};
  const Scaling scaling = scaling_of_block<Format>(a.q, extremes);
  if (member == 0 && (!a.q.one_scale || block == 0)) Format::store_scaling(a.q, block, scaling);
  const bool is_faulty = extremes.is_fault(Format::limit(a.q), a.is_input);
  encode(a, coder, scaling, is_faulty, own, values);
  for_each_further_run([&](const RunPosition& position, RunValues& further) {
    encode(a, coder, scaling, is_faulty, position, further);
  });
}

}  // namespace kernlet::kernels::quantize

namespace kernlet::kernels {
namespace quantize_inputs = quantize;  // matmul's input is quantized by the same kernel.
}
