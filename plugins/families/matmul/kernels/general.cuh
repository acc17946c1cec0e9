// Matmul on the ordinary cores, for whatever the tensor-core kernels cannot take: f32, and operands of two types.
// A warp takes a few rows, and its lanes stride over K.
#pragma once

#include "core/formats/table4.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/table.cuh"

namespace kernlet::kernels::matmul_general {

using Arguments = MatmulArguments;

// Each gives a function from a weight's expert, row and column to its value. The whole block must call it.
__device__ __forceinline__ auto reader_of(Dense /*format*/, const Arguments& a) {
  const i64 stride = a.w_pitch / (a.w_dtype == F32::kDtype ? 4 : 2);
  return [&a, stride](int expert, i64 row, i64 column) {
    const i64 index =
        a.transposed ? (expert * a.columns + column) * stride + row : (expert * a.rows + row) * stride + column;
    return load_float(a.w.parts[kCodes], a.w_dtype, index);
  };
}

__device__ __forceinline__ auto reader_of(Table4 /*format*/, const Arguments& a) {
  return [&a, levels = share_table<Table4>(a.w)](int expert, i64 row, i64 column) {
    const i64 index = (expert * a.rows + row) * a.columns + column;
    return rounded_product(levels[Table4::code_at(a.w, index)], Table4::scale_at(a.w, index));
  };
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kRows = kTile.rows / kTile.warps;
  static_assert(kRows * kTile.tokens <= kWarpSize, "a lane for each of the warp's outputs");
  const auto weight_at = reader_of(Format{}, a);
  const BlockPart part = BlockPart::of_block(a, blockIdx.x, kTile.tokens);
  const int first_row = ptx::warp_index() * kRows;
  if (first_row >= part.rows || part.tokens == 0) return;
  const T* x = static_cast<const T*>(a.x) + part.first_token * a.x_stride;

  float sums[kRows][kTile.tokens] = {};
  for (i64 k = ptx::lane_index(); k < a.columns; k += kWarpSize) {
    float weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const i64 row = part.first_row + min(first_row + r, part.rows - 1);
      weights[r] = weight_at(part.expert, row, k);
    }
#pragma unroll
    for (int t = 0; t < kTile.tokens; ++t) {
      const float input = t < part.tokens ? x[t * a.x_stride + k].widen() : 0.0F;
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r][t] = fmaf(input, weights[r], sums[r][t]);
    }
  }

  float own = 0;
#pragma unroll
  for (int output = 0; output < kRows * kTile.tokens; ++output) {
    const float sum = ptx::shfl_reduce_add(sums[output % kRows][output / kRows]);
    if (ptx::lane_index() == output) own = sum;
  }
  const int row = first_row + ptx::lane_index() % kRows;
  const int token = ptx::lane_index() / kRows;
  if (row < part.rows && token < part.tokens) part.finish(a, token, row, own);
}

}  // namespace kernlet::kernels::matmul_general
