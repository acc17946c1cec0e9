// Matmul on the CUDA cores, for whatever the tensor-core kernels cannot take: f32, and operands of two types.
// A warp takes a few rows, and its lanes stride over K.
#pragma once

#include "core/formats/table4.hpp"
#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/kernels/table.cuh"

namespace kernlet::kernels::matmul_general {

using Arguments = MatmulArguments;

// reader_of returns a function from a weight's expert, row and column to its value. The whole block must call it.
__device__ __forceinline__ auto reader_of(Dense /*format*/, const Arguments& args) {
  const i64 stride = args.w_pitch / (args.w_dtype == F32::kDtype ? 4 : 2);
  return [&args, stride](int expert, i64 row, i64 column) {
    const i64 index = args.transposed ? (expert * args.columns + column) * stride + row
                                      : (expert * args.rows + row) * stride + column;
    return load_float(args.w.parts[kCodes], args.w_dtype, index);
  };
}

__device__ __forceinline__ auto reader_of(Table4 /*format*/, const Arguments& args) {
  return [&args, levels = share_table<Table4>(args.w)](int expert, i64 row, i64 column) {
    const i64 index = (expert * args.rows + row) * args.columns + column;
    return rounded_product(levels[Table4::code_at(args.w, index)], Table4::scale_at(args.w, index));
  };
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  constexpr int kRows = kTile.rows / kTile.warps;
  const auto weight_at = reader_of(Format{}, args);
  const WorkTile tile = WorkTile::of_block(args, blockIdx.x, kTile.tokens);
  const int first_row = ptx::warp_index() * kRows;
  if (first_row >= tile.rows || tile.tokens == 0) return;
  const T* x = static_cast<const T*>(args.x) + tile.first_token * args.x_stride;

  // Mainloop.
  float acc[kRows][kTile.tokens] = {};
  for (i64 k = ptx::lane_index(); k < args.columns; k += kWarpSize) {
    float weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const i64 row = tile.first_row + min(first_row + r, tile.rows - 1);
      weights[r] = weight_at(tile.expert, row, k);
    }
#pragma unroll
    for (int t = 0; t < kTile.tokens; ++t) {
      const float input = t < tile.tokens ? x[t * args.x_stride + k].widen() : 0.0F;
#pragma unroll
      for (int r = 0; r < kRows; ++r) acc[r][t] = fmaf(input, weights[r], acc[r][t]);
    }
  }
  store_lane_sums(args, tile, first_row, acc);
}

}  // namespace kernlet::kernels::matmul_general
