// A stage of matmul_warp_tiles on the ordinary cores. Each lane makes the sums that an mma would leave with it: rows g
// and g + 8 of each slab by tokens 2t and 2t + 1 of each eight, for lane 4g + t.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// 16 bytes along K, ready to multiply.
template <class Arch, class T>
struct LanePiece {
  static constexpr bool kIsFp8 = kIsSame<T, Fp8E4m3> || kIsSame<T, Fp8E5m2>;
  float values[kIsFp8 ? 16 : 8];

  __device__ __forceinline__ void take(int index, u32 word) {
    if constexpr (kIsFp8) {
      take_pair<F16>(4 * index, ptx::cvt_f16x2_fp8x2<Arch, kIsSame<T, Fp8E5m2>>(word));
      take_pair<F16>(4 * index + 2, ptx::cvt_f16x2_fp8x2<Arch, kIsSame<T, Fp8E5m2>>(word >> 16));
    } else {
      take_pair<T>(2 * index, word);
    }
  }

  template <class Other>
  __device__ __forceinline__ void add_product(const Other& other, float& sum) const {
#pragma unroll
    for (u32 i = 0; i < sizeof(values) / sizeof(float); ++i) sum = fmaf(values[i], other.values[i], sum);
  }

 private:
  template <class Narrow>
  __device__ __forceinline__ void take_pair(int first, u32 pair) {
    values[first] = Narrow{static_cast<u16>(pair)}.widen();
    values[first + 1] = Narrow{static_cast<u16>(pair >> 16)}.widen();
  }
};

// Its sums are the bits of integers.
template <class Arch>
struct LanePiece<Arch, RowInt8> {
  int words[4];

  __device__ __forceinline__ void take(int index, u32 word) { words[index] = static_cast<int>(word); }

  __device__ __forceinline__ void add_product(const LanePiece& other, float& sum) const {
    auto total = static_cast<int>(bits_of(sum));
#pragma unroll
    for (int i = 0; i < 4; ++i) total = __dp4a(words[i], other.words[i], total);
    sum = float_from_bits(static_cast<u32>(total));
  }
};

// A box that is turned has a row for each column of K.
template <class Arch, class T, bool kIsTurned, class Box>
__device__ __forceinline__ LanePiece<Arch, T> read_piece(const Box& box, int row, int piece) {
  LanePiece<Arch, T> result;
  if constexpr (kIsTurned) {
    const auto value_at = [&](int column) -> u32 {
      return reinterpret_cast<const u16*>(box.pieces[box.place_of(8 * piece + column, row / 8)])[row % 8];
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) result.take(i, value_at(2 * i) | value_at(2 * i + 1) << 16);
  } else {
    const uint4 loaded = *reinterpret_cast<const uint4*>(box.pieces[box.place_of(row, piece)]);
    const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) result.take(i, words[i]);
  }
  return result;
}

template <class Arch, class W, class X, int kPieces, class Stage, int kSlabs, int kGroups>
__device__ __forceinline__ void multiply_by_lanes(const Stage& stage, int first_row, int first_token,
                                                  float4 (&sums)[kSlabs][kGroups]) {
  const int row = first_row + ptx::lane_index() / 4;
  const int token = first_token + ptx::lane_index() % 4 * 2;
  const auto of_w = [&](int below, int piece) {
    if constexpr (OperandKinds<W, X>::kScaled) {
      return read_piece<Arch, W, false>(stage.w, row + below, piece);
    } else {
      return read_piece<Arch, X, kIsSame<W, Transposed>>(stage.w, row + below, piece);
    }
  };
#pragma unroll 1
  for (int piece = 0; piece < kPieces; ++piece) {
    decltype(of_w(0, 0)) w[2 * kSlabs];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) w[i] = of_w(8 * i, piece);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const auto x = read_piece<Arch, X, false>(stage.x, token + i / 2 * 8 + i % 2, piece);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float4& four = sums[slab][i / 2];
        w[2 * slab].add_product(x, i % 2 == 0 ? four.x : four.y);
        w[2 * slab + 1].add_product(x, i % 2 == 0 ? four.z : four.w);
      }
    }
  }
}

}  // namespace kernlet::kernels
