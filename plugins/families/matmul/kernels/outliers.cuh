// LLM.int8's columns of outliers. A bit stands for each column, in a word for each run.
#pragma once

#include "core/formats/row_int8.hpp"
#include "plugins/families/matmul/kernels/output.cuh"
#include "plugins/kernels/ptx/memory.cuh"

namespace kernlet::kernels {

// Adds the product of those columns to y, on the ordinary cores. A thread takes four rows, and the warps take the
// tokens in turns. It follows the product of the other columns, which writes only y, and waits for it only to add.
namespace add_outliers {

using Arguments = OutlierArguments;

constexpr int kColumnsAtOnce = 8;

template <MatmulTile kTile>
struct Shared {
  u16 columns[kTile.threads() * kRunLength];  // Counted from the first that the block has a word of.
  alignas(16) float x[kColumnsAtOnce][kTile.warps][kTile.tokens / kTile.warps];
  alignas(16) float w[kColumnsAtOnce][kTile.rows + 4];
};

template <MatmulTile kTile>
__device__ __forceinline__ void gather(const Arguments& given, const BlockPart& part, i64 column, bool exists,
                                       Shared<kTile>& shared) {
  const MatmulArguments& a = given.product;
  const int own = threadIdx.x % kColumnsAtOnce;
  constexpr int kAtOnce = kTile.threads() / kColumnsAtOnce;
#pragma unroll
  for (int first = 0; first < kTile.tokens; first += kAtOnce) {
    const int token = first + threadIdx.x / kColumnsAtOnce;
    const i64 index = (part.first_token + token) * a.x_stride + column;
    shared.x[own][token % kTile.warps][token / kTile.warps] =
        exists && token < part.tokens ? load_float(a.x, given.x_dtype, index) : 0.0F;
  }
#pragma unroll
  for (int first = 0; first < kTile.rows; first += kAtOnce) {
    const int row = first + threadIdx.x / kColumnsAtOnce;
    const i64 weight_row = part.first_weight_row(a) + row;
    shared.w[own][row] = exists && row < part.rows ? RowInt8::value_at(a.w, weight_row, column) : 0.0F;
  }
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& given) {
  static_assert(kTile.rows == 4 * kWarpSize, "a warp covers the tile's rows");
  constexpr int kTokens = kTile.tokens / kTile.warps;
  __shared__ Shared<kTile> shared;
  const MatmulArguments& a = given.product;
  const BlockPart part = BlockPart::of_block(a, blockIdx.x, kTile.tokens);
  if (part.tokens == 0) return;
  const int row = ptx::lane_index() * 4;
  const int warp = ptx::warp_index();

  float4 sums[kTokens] = {};
  bool has_outliers = false;
#pragma unroll 1
  for (i64 first = 0; first < a.columns; first += kTile.threads() * kRunLength) {
    const i64 run = first / kRunLength + threadIdx.x;
    u32 bits = run * kRunLength < a.columns ? given.outliers[run] : 0;
    u32 count = 0;
    for (u32 at = ptx::block_exclusive_sum<kTile.warps, u32>(__popc(bits), count); bits != 0; bits &= bits - 1)
      shared.columns[at++] = threadIdx.x * kRunLength + __ffs(bits) - 1;
#pragma unroll 1
    for (u32 done = 0; done < count; done += kColumnsAtOnce) {
      has_outliers = true;
      const u32 own = done + threadIdx.x % kColumnsAtOnce;
      __syncthreads();
      gather(given, part, first + shared.columns[min(own, count - 1)], own < count, shared);
      __syncthreads();
#pragma unroll
      for (int column = 0; column < kColumnsAtOnce; ++column) {
        const float4 w = *reinterpret_cast<const float4*>(&shared.w[column][row]);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          const float x = shared.x[column][warp][i];
          sums[i] = sums[i] + float4{x * w.x, x * w.y, x * w.z, x * w.w};
        }
      }
    }
  }
  ptx::griddep_wait<Arch>();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int token = i * kTile.warps + warp;
    if (has_outliers && token < part.tokens) finish_four<Arch>(a, part, token, row, sums[i]);
  }
}

}  // namespace add_outliers
}  // namespace kernlet::kernels
