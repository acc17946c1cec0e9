// Copies that give the tensor-core kernels the operands that they take.
#pragma once

#include "plugins/kernels/sparse/bands.cuh"

namespace kernlet::kernels {

// Four 4-bit values as bytes.
__device__ __forceinline__ u32 widen_nibbles(u32 nibbles, bool is_signed) {
  const u32 bytes = __byte_perm(nibbles & 0x0F0F, nibbles >> 4 & 0x0F0F, 0x5140);
  return is_signed ? bytes | (bytes & 0x08080808) * 30 : bytes;
}

namespace arrange_lines {

using Arguments = ArrangeArguments;

// A word of the copy, from the values of a line that start at `first`. Only `left` of them exist.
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

// Where the lines cross, a thread loads a word from each of a chunk's worth of lines, and makes a chunk of each of the
// word's. A warp then reads runs of 32 bytes and writes runs of 64.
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

template <class Arch, class A, class B, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.warps == 8, "the threads' places assume it");
  const u32 stripe = blockIdx.x / a.blocks_along;
  const u32 batch = stripe / a.blocks_across;
  const i64 line = i64{stripe % a.blocks_across} * a.block_lines();
  const i64 byte = i64{blockIdx.x % a.blocks_along} * Arguments::kSide;
  ptx::wait_for_previous_kernel<Arch>();
  switch (sparse::bits_in(a.from.dtype)) {
    case 4: return arrange<4>(a, batch, line, byte);
    case 8: return arrange<8>(a, batch, line, byte);
    default: return arrange<16>(a, batch, line, byte);
  }
}

}  // namespace arrange_lines

// A block takes a band: it zeroes the rows, and then puts the entries in.
namespace expand_bands {

using Arguments = ExpandArguments;

template <class Arch, class A, class B, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Pattern& pattern = a.pattern;
  const i64 band = blockIdx.x;
  const int rows = pattern.rows_in(band);
  u8* to = a.to + (band << pattern.vector_shift) * a.pitch;
  ptx::wait_for_previous_kernel<Arch>();
  sparse::Fault fault;
  const sparse::Span span = pattern.entries_of(band, fault);
  for (i64 chunk = threadIdx.x; chunk < rows * a.pitch / kChunkBytes; chunk += kTile.threads())
    reinterpret_cast<uint4*>(to)[chunk] = {};
  __syncthreads();

  bool is_disordered = false;
  for (i64 entry = span.begin + threadIdx.x; entry < span.end; entry += kTile.threads()) {
    const u8* line = a.values.line(0, pattern.value_line(band, entry));
    int values[sparse::kLongestVector];
#pragma unroll
    for (int row = 0; row < sparse::kLongestVector; ++row)
      values[row] = row < rows ? sparse::load_integer(line, a.values.dtype, pattern.value_place(entry, row)) : 0;
    const i64 before = entry > span.begin && !pattern.is_two_of_four ? pattern.index_of(entry - 1) : -1;
    const i64 column = pattern.column_of(band, entry, fault);
    if (column < 0) continue;
    is_disordered |= column <= before;
#pragma unroll
    for (int row = 0; row < sparse::kLongestVector; ++row) {
      if (row >= rows) break;
      if (sparse::bits_in(a.values.dtype) == 16) {
        reinterpret_cast<u16*>(to + row * a.pitch)[column] = static_cast<u16>(values[row]);
      } else {
        to[row * a.pitch + column] = static_cast<u8>(values[row]);
      }
    }
  }
  is_disordered = __syncthreads_or(is_disordered ? 1 : 0) != 0;
  if (threadIdx.x == 0) a.marks[band] = is_disordered ? 1 : 0;
  report_if_any(a.report, fault);
}

}  // namespace expand_bands
}  // namespace kernlet::kernels
