// Copies a dense operand into the form that the other kernels take. arguments.hpp describes it.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels::arrange_lines {

using Arguments = ArrangeArguments;

// Builds one word of the copy from a line's values, from `first` on. Only `left` of them exist.
template <int kBits>
__device__ __noinline__ u32 load_word_slowly(const u8* line, int dtype, i64 first, i64 left) {
  constexpr int kWidth = kBits == 16 ? 16 : 8;
  u32 word = 0;
  for (int i = 0; i < 32 / kWidth && i < left; ++i)
    word |= (sparse::load_integer(line, dtype, first + i) & ((1U << kWidth) - 1)) << kWidth * i;
  return word;
}

// Word i starts `i * gap` bytes and `i * along` values after the first, and the lines end after `left` values. Only the
// first `count` exist.
template <int kBits, int kCount>
__device__ __forceinline__ void load_words(u32 (&words)[kCount], const u8* line, i64 gap, int along, int dtype,
                                           i64 first, i64 left, i64 count) {
  constexpr int kValues = kBits == 16 ? 2 : 4;
  constexpr int kBytes = kValues * kBits / 8;
  const u8* start = line + first * kBits / 8;
  if (count >= kCount && left >= (kCount - 1) * along + kValues && (reinterpret_cast<u64>(start) | gap) % kBytes == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u8* at = start + i * (gap + along * kBits / 8);
      words[i] = kBits == 4 ? widen_nibbles(*reinterpret_cast<const u16*>(at), sparse::is_signed(dtype))
                            : *reinterpret_cast<const u32*>(at);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    words[i] = i < count && left > i * along
                   ? load_word_slowly<kBits>(line + i * gap, dtype, first + i * along, left - i * along)
                   : 0;
}

// One thread's share of the copy. Eight threads cover the kSide bytes of a line.
template <int kBits>
__device__ __forceinline__ void arrange(const Arguments& a, u32 batch, i64 first_line, i64 first_byte) {
  constexpr int kSize = kBits == 16 ? 2 : 1;
  constexpr int kInWord = 4 / kSize;
  const int thread = static_cast<int>(threadIdx.x);
  const auto chunk_at = [&](i64 line, i64 byte) {
    return reinterpret_cast<uint4*>(a.to + (batch * a.lines + line) * a.pitch + byte);
  };
  if (!a.from.by_columns) {
    const i64 line = first_line + thread / 8;
    const i64 byte = first_byte + thread % 8 * kChunkBytes;
    if (line >= a.lines || byte >= a.pitch) return;
    u32 words[4];
    load_words<kBits>(words, a.from.line(batch, line), 0, kInWord, a.from.dtype, byte / kSize, a.length - byte / kSize,
                      4);
    *chunk_at(line, byte) = {words[0], words[1], words[2], words[3]};
    return;
  }

  // Transposition: a thread loads a word from each of a chunk's worth of source lines, and makes a chunk of each
  // value in the word. A warp then reads 32 bytes of each line, and writes 64.
  const i64 line = first_line + (thread / kWarpSize % 4 * 8 + thread % 8) * kInWord;
  const i64 byte = first_byte + (thread / 128 * 4 + thread / 8 % 4) * kChunkBytes;
  if (line >= a.lines || byte >= a.pitch) return;
  u32 words[4 * kInWord];
  load_words<kBits>(words, a.from.line(batch, byte / kSize), a.from.pitch, 0, a.from.dtype, line, a.lines - line,
                    a.length - byte / kSize);
#pragma unroll
  for (int own = 0; own < kInWord; ++own) {
    const auto gathered = [&](int i) {
      if constexpr (kSize == 2) {
        return __byte_perm(words[2 * i], words[2 * i + 1], own == 0 ? 0x5410 : 0x7632);
      } else {
        const u32 two = own < 2 ? 0x5140 : 0x7362;
        return __byte_perm(__byte_perm(words[4 * i], words[4 * i + 1], two),
                           __byte_perm(words[4 * i + 2], words[4 * i + 3], two), own % 2 == 0 ? 0x5410 : 0x7632);
      }
    };
    if (line + own < a.lines) *chunk_at(line + own, byte) = {gathered(0), gathered(1), gathered(2), gathered(3)};
  }
}

// The same for values of one or two words. Neighbouring threads read neighbouring values, whichever way those lie.
__device__ __forceinline__ void arrange_words(const Arguments& a, u32 batch, i64 first_line, i64 first_byte) {
  const int thread = static_cast<int>(threadIdx.x);
  const int size = a.value_bytes();
  const int own_line = a.from.by_columns ? thread / 2 % a.block_lines() : thread / 8;
  const int own_chunk = a.from.by_columns ? thread / 2 / a.block_lines() * 2 + thread % 2 : thread % 8;
  const i64 line = first_line + own_line;
  const i64 byte = first_byte + own_chunk * kChunkBytes;
  if (line >= a.lines || own_chunk >= 8 || byte >= a.pitch) return;
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const i64 value = (byte + 4 * i) >> (size == 8 ? 3 : 2);
    const u8* at =
        a.from.by_columns ? a.from.line(batch, value) + line * size : a.from.line(batch, line) + value * size;
    words[i] = value < a.length ? *reinterpret_cast<const u32*>(at + (4 * i & (size - 1))) : 0;
  }
  *reinterpret_cast<uint4*>(a.to + (batch * a.lines + line) * a.pitch + byte) = {words[0], words[1], words[2],
                                                                                 words[3]};
}

template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.warps == 8, "the threads' coordinates assume 256 threads");
  const u32 stripe = blockIdx.x / a.blocks_along;
  const u32 batch = stripe / a.blocks_across;
  const i64 line = i64{stripe % a.blocks_across} * a.block_lines();
  const i64 byte = i64{blockIdx.x % a.blocks_along} * Arguments::kSide;
  ptx::griddep_wait<Arch>();
  switch (sparse::bits_in(a.from.dtype)) {
    case 4: return arrange<4>(a, batch, line, byte);
    case 8: return arrange<8>(a, batch, line, byte);
    case 16: return arrange<16>(a, batch, line, byte);
    default: return arrange_words(a, batch, line, byte);
  }
}

}  // namespace kernlet::kernels::arrange_lines
