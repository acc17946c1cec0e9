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
  const auto add = [&](const void* data, int dtype, i64 index) {
    with_float_type(dtype, [&]<class T>(T) {
      const T* four = static_cast<const T*>(data) + index;
      acc = acc + float4{four[0].widen(), four[1].widen(), four[2].widen(), four[3].widen()};
    });
  };
  if (args.bias != nullptr) add(args.bias, args.bias_dtype, tile.expert * args.bias_stride + tile.first_row + row);
  if (args.accumulates) add(args.y, args.y_dtype, at);
  with_float_type(args.y_dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(args.y) + at;
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<float4*>(to) = acc;
    } else {
      *reinterpret_cast<uint2*>(to) = {ptx::cvt_rn_x2<Arch, T>(acc.x, acc.y), ptx::cvt_rn_x2<Arch, T>(acc.z, acc.w)};
    }
  });
}

}  // namespace kernlet::kernels
