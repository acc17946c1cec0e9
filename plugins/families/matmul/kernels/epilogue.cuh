// What the matmul epilogues share: transposing accumulators through shared memory, and storing y of any type and
// alignment.
#pragma once

#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Stores an mma's C fragment, 16 rows by 8 tokens, in an array of tokens by rows.
template <int kLength>
__device__ __forceinline__ void store_transposed(float (*tokens)[kLength], int first_row, const float4& acc) {
  const int token = ptx::lane_index() % 4 * 2;
  const int row = first_row + ptx::lane_index() / 4;
  tokens[token][row] = acc.x;
  tokens[token + 1][row] = acc.y;
  tokens[token][row + 8] = acc.z;
  tokens[token + 1][row + 8] = acc.w;
}

// Stores several C fragments, each for the next 8 tokens.
template <int kLength, int kCount>
__device__ __forceinline__ void store_transposed(float (*tokens)[kLength], int first_row, const float (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    store_transposed(tokens + 2 * i, first_row, float4{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
}

__device__ __forceinline__ float4 load_x4(const void* data, int dtype, i64 index) {
  return with_float_type(dtype, [&]<class T>(T) {
    const T* four = static_cast<const T*>(data) + index;
    return float4{four[0].widen(), four[1].widen(), four[2].widen(), four[3].widen()};
  });
}

// The four values are aligned as a whole.
template <class Arch>
__device__ __forceinline__ void store_x4(void* data, int dtype, i64 index, const float4& values) {
  with_float_type(dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(data) + index;
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<float4*>(to) = values;
    } else {
      *reinterpret_cast<uint2*>(to) = {ptx::cvt_rn_x2<Arch, T>(values.x, values.y),
                                       ptx::cvt_rn_x2<Arch, T>(values.z, values.w)};
    }
  });
}

// Adds the bias, and y if the call accumulates, to four neighbouring rows of one token, and stores them. `token` and
// `row` count from the tile's first. Rows past the tile's end are skipped.
template <class Arch>
__device__ __forceinline__ void store_output_x4(const MatmulArguments& args, const WorkTile& tile, int token, int row,
                                                float4 acc) {
  if (!args.vector_stores || row + 4 > tile.rows) {
#pragma unroll 1
    for (int each = row; each < min(row + 4, tile.rows); ++each, acc = {acc.y, acc.z, acc.w, 0})
      tile.store_output(args, token, each, acc.x);
    return;
  }
  const i64 at = (tile.first_token + token) * args.y_stride + tile.first_row + row;
  if (args.bias != nullptr)
    acc = acc + load_x4(args.bias, args.bias_dtype, tile.expert * args.bias_stride + tile.first_row + row);
  if (args.accumulates) acc = acc + load_x4(args.y, args.y_dtype, at);
  store_x4<Arch>(args.y, args.y_dtype, at, acc);
}

// Adds up each of a warp's sums over its lanes, and leaves it with one lane to store.
template <int kRows, int kTokens>
__device__ __forceinline__ void store_lane_sums(const MatmulArguments& args, const WorkTile& tile, int first_row,
                                                const float (&acc)[kRows][kTokens]) {
  static_assert(kRows * kTokens <= kWarpSize, "a lane for each of the warp's outputs");
  float own = 0;
#pragma unroll
  for (int output = 0; output < kRows * kTokens; ++output) {
    const float sum = ptx::shfl_reduce_add(acc[output % kRows][output / kRows]);
    if (ptx::lane_index() == output) own = sum;
  }
  const int row = first_row + ptx::lane_index() % kRows;
  const int token = ptx::lane_index() / kRows;
  if (row < tile.rows && token < tile.tokens) tile.store_output(args, token, row, own);
}

}  // namespace kernlet::kernels
