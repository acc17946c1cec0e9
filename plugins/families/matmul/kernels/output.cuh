// Writes sums to y, of any type and alignment.
#pragma once

#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Puts the sums of an mma, which are 16 rows by 8 tokens, in an array of tokens by rows.
template <int kLength>
__device__ __forceinline__ void spread(float (*tokens)[kLength], int first_row, const float4& sums) {
  const int token = ptx::lane_index() % 4 * 2;
  const int row = first_row + ptx::lane_index() / 4;
  tokens[token][row] = sums.x;
  tokens[token + 1][row] = sums.y;
  tokens[token][row + 8] = sums.z;
  tokens[token + 1][row + 8] = sums.w;
}

// The same for several, each on the next 8 tokens.
template <int kLength, int kCount>
__device__ __forceinline__ void spread(float (*tokens)[kLength], int first_row, const float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    spread(tokens + 2 * i, first_row, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
}

// Four neighbouring rows of one token, counted from the part's first. Some may lie past its end.
template <class Arch>
__device__ __forceinline__ void finish_four(const MatmulArguments& a, const BlockPart& part, int token, int row,
                                            float4 sums) {
  if (!a.writes_fours || row + 4 > part.rows) {
#pragma unroll 1
    for (int own = row; own < min(row + 4, part.rows); ++own, sums = {sums.y, sums.z, sums.w, 0})
      part.finish(a, token, own, sums.x);
    return;
  }
  const i64 at = (part.first_token + token) * a.y_stride + part.first_row + row;
  const auto add = [&](const void* data, int dtype, i64 index) {
    with_float_type(dtype, [&]<class T>(T) {
      const T* four = static_cast<const T*>(data) + index;
      sums = sums + float4{four[0].widen(), four[1].widen(), four[2].widen(), four[3].widen()};
    });
  };
  if (a.bias != nullptr) add(a.bias, a.bias_dtype, part.expert * a.bias_stride + part.first_row + row);
  if (a.accumulates) add(a.y, a.y_dtype, at);
  with_float_type(a.y_dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(a.y) + at;
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<float4*>(to) = sums;
    } else {
      *reinterpret_cast<uint2*>(to) = {ptx::cvt_rn_x2<Arch, T>(sums.x, sums.y),
                                       ptx::cvt_rn_x2<Arch, T>(sums.z, sums.w)};
    }
  });
}

}  // namespace kernlet::kernels
