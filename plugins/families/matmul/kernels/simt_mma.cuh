// A stage of matmul_warp_tiles on the CUDA cores (SIMT). Each lane computes the C fragments that an mma would give it,
// so the epilogue is the same: lane 4g + t has rows g and g + 8 of each slab, by tokens 2t and 2t + 1 of each eight.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"
#include "plugins/kernels/ptx/pairs.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

// A 16-byte chunk along K, converted to f32.
template <class Arch, class T>
struct SimtChunk {
  static constexpr bool kIsFp8 = kIsSame<T, Fp8E4m3> || kIsSame<T, Fp8E5m2>;
  float values[kIsFp8 ? 16 : 8];

  __device__ __forceinline__ void set_word(int index, u32 word) {
    if constexpr (kIsFp8) {
      set_pair<F16>(4 * index, ptx::cvt_f16x2_fp8x2<Arch, kIsSame<T, Fp8E5m2>>(word));
      set_pair<F16>(4 * index + 2, ptx::cvt_f16x2_fp8x2<Arch, kIsSame<T, Fp8E5m2>>(word >> 16));
    } else {
      set_pair<T>(2 * index, word);
    }
  }

  template <class Other>
  __device__ __forceinline__ void add_dot(const Other& other, float& sum) const {
#pragma unroll
    for (u32 i = 0; i < sizeof(values) / sizeof(float); ++i) sum = fmaf(values[i], other.values[i], sum);
  }

 private:
  template <class Narrow>
  __device__ __forceinline__ void set_pair(int first, u32 pair) {
    values[first] = Narrow{static_cast<u16>(pair)}.widen();
    values[first + 1] = Narrow{static_cast<u16>(pair >> 16)}.widen();
  }
};

// int8 uses dp4a, and keeps its int32 accumulators as the bits of floats.
template <class Arch>
struct SimtChunk<Arch, RowInt8> {
  int words[4];

  __device__ __forceinline__ void set_word(int index, u32 word) { words[index] = static_cast<int>(word); }

  __device__ __forceinline__ void add_dot(const SimtChunk& other, float& sum) const {
    auto total = static_cast<int>(bits_of(sum));
#pragma unroll
    for (int i = 0; i < 4; ++i) total = __dp4a(words[i], other.words[i], total);
    sum = float_from_bits(static_cast<u32>(total));
  }
};

// A transposed tile has a row for each column of K.
template <class Arch, class T, bool kTransposed, class SharedTile>
__device__ __forceinline__ SimtChunk<Arch, T> read_chunk(const SharedTile& tile, int row, int chunk) {
  SimtChunk<Arch, T> result;
  if constexpr (kTransposed) {
    const auto value_at = [&](int column) -> u32 {
      return reinterpret_cast<const u16*>(tile.chunks[tile.swizzle(8 * chunk + column, row / 8)])[row % 8];
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) result.set_word(i, value_at(2 * i) | value_at(2 * i + 1) << 16);
  } else {
    const uint4 loaded = *reinterpret_cast<const uint4*>(tile.chunks[tile.swizzle(row, chunk)]);
    const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) result.set_word(i, words[i]);
  }
  return result;
}

template <class Arch, class W, class X, int kChunks, class Stage, int kSlabs, int kGroups>
__device__ __forceinline__ void simt_mma(const Stage& stage, int first_row, int first_token,
                                         float4 (&acc)[kSlabs][kGroups]) {
  const int row = first_row + ptx::lane_index() / 4;
  const int token = first_token + ptx::lane_index() % 4 * 2;
  const auto read_w = [&](int below, int chunk) {
    if constexpr (OperandKinds<W, X>::kScaled) {
      return read_chunk<Arch, W, false>(stage.w, row + below, chunk);
    } else {
      return read_chunk<Arch, X, kIsSame<W, Transposed>>(stage.w, row + below, chunk);
    }
  };
#pragma unroll 1
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    decltype(read_w(0, 0)) w[2 * kSlabs];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) w[i] = read_w(8 * i, chunk);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const auto x = read_chunk<Arch, X, false>(stage.x, token + i / 2 * 8 + i % 2, chunk);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float4& c = acc[slab][i / 2];
        w[2 * slab].add_dot(x, i % 2 == 0 ? c.x : c.y);
        w[2 * slab + 1].add_dot(x, i % 2 == 0 ? c.z : c.w);
      }
    }
  }
}

}  // namespace kernlet::kernels
