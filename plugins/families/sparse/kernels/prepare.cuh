// Copies that bring operands into the form that the tensor-core kernels take. arguments.hpp describes both kernels.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"

namespace kernlet::kernels {

// Widens four 4-bit values to bytes. A sign bit times 30 is 0xF0, which extends it.
__device__ __forceinline__ u32 widen_nibbles(u32 nibbles, bool is_signed) {
  const u32 bytes = __byte_perm(nibbles & 0x0F0F, nibbles >> 4 & 0x0F0F, 0x5140);
  return is_signed ? bytes | (bytes & 0x08080808) * 30 : bytes;
}

namespace arrange_lines {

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
    default: return arrange<16>(a, batch, line, byte);
  }
}

}  // namespace arrange_lines

// A block takes a band, and scatters its entries into shared memory, a strip of the rows at a time. The band's
// columns must rise.
namespace expand_bands {

using Arguments = ExpandArguments;

constexpr int kStripBytes = 4096;
using Strip = u8[sparse::kLongestVector][kStripBytes];

// The whole block calls this, and each thread scatters one entry from `next` on. Returns how many of them lie in
// the strip. Nothing is stored once the band is disordered, since two threads might then have the same column.
template <int kBits>
__device__ __forceinline__ int scatter_entries(const Arguments& a, Strip& strip, i64 first_column,
                                               const sparse::Span& span, i64 next, bool& is_disordered,
                                               sparse::Fault& fault) {
  using Value = Choice<kBits == 16, u16, u8>;
  const sparse::Pattern& pattern = a.pattern;
  const i64 entry = next + threadIdx.x;
  const int rows = entry < span.end ? pattern.rows_in(blockIdx.x) : 0;
  const int dtype = sparse::integer_type(kBits, sparse::is_signed(a.values.dtype));
  const u8* line = a.values.line(0, pattern.value_line(blockIdx.x, entry));
  const i64 top = pattern.value_place(entry, 0);
  int values[sparse::kLongestVector];
#pragma unroll
  for (int row = 0; row < sparse::kLongestVector; ++row)
    values[row] = row < rows ? sparse::load_integer(line, dtype, top + row) : 0;
  const i64 before = rows > 0 && entry > span.begin && !pattern.is_two_of_four ? pattern.index_of(entry - 1) : -1;
  const i64 column = rows > 0 ? pattern.column_of(blockIdx.x, entry, fault) : sparse::Pattern::kElsewhere;
  const bool exists = column != sparse::Pattern::kElsewhere;
  is_disordered |= __syncthreads_or(exists && (column < 0 || column <= before) ? 1 : 0) != 0;
  const bool is_taken = exists && column - first_column < kStripBytes / int{sizeof(Value)};
#pragma unroll
  for (int row = 0; row < sparse::kLongestVector; ++row) {
    if (row < rows && is_taken && !is_disordered)
      reinterpret_cast<Value*>(strip[row])[column - first_column] = static_cast<Value>(values[row]);
  }
  return __syncthreads_count(is_taken ? 1 : 0);
}

template <int kBits, BandTile kTile>
__device__ __forceinline__ void expand(const Arguments& a, Strip& strip, sparse::Fault& fault) {
  static_assert(kTile.threads() * kChunkBytes == kStripBytes, "a thread has a chunk of each row");
  const int rows = a.pattern.rows_in(blockIdx.x);
  u8* to = a.to + (i64{blockIdx.x} << a.pattern.vector_shift) * a.pitch;
  const auto chunk_of = [&](u8* row) -> uint4& { return reinterpret_cast<uint4*>(row)[threadIdx.x]; };
  const sparse::Span span = a.pattern.entries_of(blockIdx.x, fault);
  i64 next = span.begin;
  bool is_disordered = false;
  for (i64 byte = 0; byte < a.pitch; byte += kStripBytes) {
    // Zero, scatter, store. The barriers in scatter_entries separate the three.
    for (int row = 0; row < rows; ++row) chunk_of(strip[row]) = {};
    for (int taken = kTile.threads(); taken == kTile.threads(); next += taken)
      taken = scatter_entries<kBits>(a, strip, kBits == 16 ? byte / 2 : byte, span, next, is_disordered, fault);
    for (int row = 0; row < rows && byte + threadIdx.x * kChunkBytes < a.pitch; ++row)
      chunk_of(to + row * a.pitch + byte) = chunk_of(strip[row]);
  }
  if (threadIdx.x == 0) a.marks[blockIdx.x] = is_disordered || fault.exists() ? 1 : 0;
}

template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ __align__(kChunkBytes) Strip strip;
  ptx::griddep_wait<Arch>();
  sparse::Fault fault;
  switch (sparse::bits_in(a.values.dtype)) {
    case 4: expand<4, kTile>(a, strip, fault); break;
    case 8: expand<8, kTile>(a, strip, fault); break;
    default: expand<16, kTile>(a, strip, fault);
  }
  report_if_any(a.report, fault);
}

}  // namespace expand_bands
}  // namespace kernlet::kernels
