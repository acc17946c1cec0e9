// What the encoder and the decoder of weights share. core/formats/compressed/exponents.hpp has the layout. A lane works
// on four bytes at once. Its register j holds values j, j + 8, j + 16 and j + 24, so that shifting it by j gives each
// value's bit its own place in a word.
#pragma once

#include "core/formats/compressed/exponents.hpp"
#include "plugins/families/compress/kernels/tile_rows.cuh"

namespace kernlet::kernels {

constexpr u32 kEachByte = 0x01010101;
using LaneBytes = u32[8];

// Transposes four rows of four bytes.
__device__ __forceinline__ void transpose_bytes(u32& a, u32& b, u32& c, u32& d) {
  const u32 pairs[] = {__byte_perm(a, b, 0x5140), __byte_perm(c, d, 0x5140), __byte_perm(a, b, 0x7362),
                       __byte_perm(c, d, 0x7362)};
  a = __byte_perm(pairs[0], pairs[1], 0x5410);
  b = __byte_perm(pairs[0], pairs[1], 0x7632);
  c = __byte_perm(pairs[2], pairs[3], 0x5410);
  d = __byte_perm(pairs[2], pairs[3], 0x7632);
}

// A lane's row of a tile. After `transpose`, which is its own inverse, `high` and `low` give the bytes of its values.
template <class T>
struct LaneRow {
  static constexpr int kWords = compressed::kLaneLength * sizeof(T) / 4;
  static constexpr int kQuarter = kWords / 4;

  u32 words[kWords];

  __device__ __forceinline__ void transpose() {
#pragma unroll
    for (int i = 0; i < kQuarter; ++i)
      transpose_bytes(words[i], words[i + kQuarter], words[i + 2 * kQuarter], words[i + 3 * kQuarter]);
  }
  __device__ __forceinline__ u32& low(int j) { return words[j * sizeof(T) / 4 + j * sizeof(T) % 4 * kQuarter]; }
  __device__ __forceinline__ u32& high(int j) {
    return words[j * sizeof(T) / 4 + (j * sizeof(T) % 4 + sizeof(T) - 1) * kQuarter];
  }
};

__device__ __forceinline__ u32 word_of_bits(const LaneBytes& bytes, int bit) {
  u32 word = 0;
#pragma unroll
  for (int j = 0; j < 8; ++j) word |= (j >= bit ? bytes[j] << (j - bit) : bytes[j] >> (bit - j)) & kEachByte << j;
  return word;
}

// Register j's bits of such a word, at `bit` of each byte.
__device__ __forceinline__ u32 bits_of_word(u32 word, int j, int bit) {
  return (j >= bit ? word >> (j - bit) : word << (bit - j)) & kEachByte << bit;
}

// The bits of `ones` where the mask is set, and the others' elsewhere. Written in C++ it takes two instructions.
__device__ __forceinline__ u32 blend(u32 mask, u32 ones, u32 others) {
  asm("lop3.b32 %0, %1, %0, %2, 0xCA;" : "+r"(ones) : "r"(mask), "r"(others));
  return ones;
}

}  // namespace kernlet::kernels
