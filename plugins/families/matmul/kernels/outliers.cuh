// LLM.int8's outlier columns. Their mask has a bit for each column, in 32-bit words.
#pragma once

#include "core/formats/row_int8.hpp"
#include "plugins/families/matmul/kernels/decoders/layout.hpp"
#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// Adds the product of the outlier columns to y, on the CUDA cores. A thread takes four rows, and the warps take the
// tokens round-robin. The int8 matmul before it writes only y, so the PDL wait comes only in the epilogue.
namespace add_outliers {

using Arguments = OutlierArguments;

constexpr int kColumnsAtOnce = 8;

template <MatmulTile kTile>
struct Shared {
  u16 columns[kTile.threads() * kRunLength];  // The outlier columns, counted from the round's first column.
  alignas(16) float x[kColumnsAtOnce][kTile.warps][kTile.tokens / kTile.warps];
  alignas(16) float w[kColumnsAtOnce][kTile.rows + kBankPadding];
};

// Loads kColumnsAtOnce columns of x and w to shared memory, as f32. Each thread passes the column that it loads.
template <MatmulTile kTile>
__device__ __forceinline__ void gather(const Arguments& outlier_args, const WorkTile& tile, i64 column, bool exists,
                                       Shared<kTile>& shared) {
  const MatmulArguments& args = outlier_args.matmul;
  const int own = threadIdx.x % kColumnsAtOnce;
  constexpr int kAtOnce = kTile.threads() / kColumnsAtOnce;
#pragma unroll
  for (int first = 0; first < kTile.tokens; first += kAtOnce) {
    const int token = first + threadIdx.x / kColumnsAtOnce;
    const i64 index = (tile.first_token + token) * args.x_stride + column;
    shared.x[own][token % kTile.warps][token / kTile.warps] =
        exists && token < tile.tokens ? load_float(args.x, outlier_args.x_dtype, index) : 0.0F;
  }
#pragma unroll
  for (int first = 0; first < kTile.rows; first += kAtOnce) {
    const int row = first + threadIdx.x / kColumnsAtOnce;
    const i64 weight_row = tile.first_weight_row(args) + row;
    shared.w[own][row] = exists && row < tile.rows ? RowInt8::value_at(args.w, weight_row, column) : 0.0F;
  }
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& outlier_args) {
  static_assert(kTile.rows == 4 * kWarpSize, "a warp covers the tile's rows");
  constexpr int kTokens = kTile.tokens / kTile.warps;
  __shared__ Shared<kTile> shared;
  const MatmulArguments& args = outlier_args.matmul;
  const WorkTile tile = WorkTile::of_block(args, blockIdx.x, kTile.tokens);
  if (tile.tokens == 0) return;
  const int row = ptx::lane_index() * 4;
  const int warp = ptx::warp_index();

  float4 acc[kTokens] = {};
  bool has_outliers = false;
#pragma unroll 1
  for (i64 first = 0; first < args.columns; first += kTile.threads() * kRunLength) {
    // List the outlier columns of one word for each thread.
    const i64 run = first / kRunLength + threadIdx.x;
    u32 bits = run * kRunLength < args.columns ? outlier_args.outliers[run] : 0;
    u32 count = 0;
    for (u32 at = ptx::block_exclusive_sum<kTile.warps, u32>(__popc(bits), count); bits != 0; bits &= bits - 1)
      shared.columns[at++] = threadIdx.x * kRunLength + __ffs(bits) - 1;

    // Gather and multiply them, a few at a time.
#pragma unroll 1
    for (u32 done = 0; done < count; done += kColumnsAtOnce) {
      has_outliers = true;
      const u32 own = done + threadIdx.x % kColumnsAtOnce;
      __syncthreads();
      gather(outlier_args, tile, first + shared.columns[min(own, count - 1)], own < count, shared);
      __syncthreads();
#pragma unroll
      for (int column = 0; column < kColumnsAtOnce; ++column) {
        const float4 w = *reinterpret_cast<const float4*>(&shared.w[column][row]);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          const float x = shared.x[column][warp][i];
          acc[i] = acc[i] + float4{x * w.x, x * w.y, x * w.z, x * w.w};
        }
      }
    }
  }

  // Epilogue: the int8 matmul must have written y.
  ptx::griddep_wait<Arch>();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int token = i * kTile.warps + warp;
    if (has_outliers && token < tile.tokens) store_output_x4<Arch>(args, tile, token, row, acc[i]);
  }
}

}  // namespace add_outliers
}  // namespace kernlet::kernels
