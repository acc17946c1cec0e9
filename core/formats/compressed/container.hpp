// A compressed stream: a header, an index with the end of each chunk, and the chunks. docs/reference/stream-format.md
// specifies it.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"

namespace kernlet::compressed {

constexpr u32 kMagic = 0x5A4C4B89;  // 0x89, then "KLZ".
constexpr int kVersion = 1;
constexpr int kMostAxes = 8;
constexpr u64 kMostDecodedBytes = u64{1} << 56;

constexpr int kTileLength = 1024;
constexpr int kChunkTiles = 8;
constexpr i64 kChunkLength = i64{kChunkTiles} * kTileLength;
constexpr i64 kIndexEntryBytes = sizeof(u64);

// The C API's KL_CAUSE_ values.
enum Fault : u8 { kSound = 0, kNoRoom = 7, kNotAStream, kCut, kDamaged, kTooNew, kOtherArray };

// A checksum is the sum of these terms, so its words may be added in any order. A term is a bijection of its word, by
// MurmurHash3's multipliers, so no change to one word leaves the sum the same.
KL_PORTABLE u32 checksum_term(u32 word, u32 position) {
  u32 mixed = (word + (position + 1) * 0x9E3779B9U) * 0x85EBCA6BU;
  mixed = (mixed ^ mixed >> 15) * 0xC2B2AE35U;
  return mixed ^ mixed >> 16;
}

// The start of a chunk. The tiles' bodies follow it.
struct ChunkHead {
  u32 checksum;  // Over the whole chunk, with the chunk's number in this word's place.
  u16 descriptors[kChunkTiles];
};

KL_PORTABLE u32 chunk_number_term(i64 number) { return checksum_term(static_cast<u32>(number), 0); }

KL_PORTABLE constexpr i64 chunk_count(i64 values) { return divide_up(values, kChunkLength); }
KL_PORTABLE constexpr i64 raw_body_bytes(i64 values, int dtype) {
  return round_up<i64>(values * bytes_of_dtype(dtype), 4);
}

KL_PORTABLE constexpr i64 most_chunk_bytes(i64 values, int dtype) {
  return chunk_count(values) * i64{sizeof(ChunkHead)} + raw_body_bytes(values, dtype);
}

// Whether two entries of the index can be the start and the end of a chunk of that many values.
KL_PORTABLE bool is_chunk_span(u64 start, u64 end, int values, int dtype) {
  return end >= start && end - start >= sizeof(ChunkHead) &&
         end - start <= static_cast<u64>(most_chunk_bytes(values, dtype)) && (start | end) % 4 == 0;
}

// The header as it is stored, except that a stream has only `rank` extents.
struct Header {
  static constexpr i64 kFixedBytes = 48;

  u32 magic;
  u16 version;
  u16 flags;     // None yet.
  u32 checksum;  // Over the header, with 0 in this word's place.
  u8 type_code;
  u8 type_bits;
  u8 rank;
  u8 predicted_axes;
  u64 stream_bytes;
  double bound;
  double step;
  double fill;
  u64 shape[kMostAxes];

  [[nodiscard]] KL_PORTABLE int dtype() const { return 1 << 16 | type_bits << 8 | type_code; }
  [[nodiscard]] KL_PORTABLE i64 bytes() const { return kFixedBytes + i64{sizeof(u64)} * rank; }
  [[nodiscard]] KL_PORTABLE i64 chunks_start() const { return bytes() + kIndexEntryBytes * chunk_count(count()); }
  [[nodiscard]] KL_PORTABLE i64 most_stream_bytes() const {
    return chunks_start() + most_chunk_bytes(count(), dtype());
  }

  [[nodiscard]] KL_PORTABLE i64 count() const {
    u64 product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= shape[axis];
    return static_cast<i64>(product);
  }

  [[nodiscard]] KL_PORTABLE u32 computed_checksum() const {
    const u32 kinds = type_code | type_bits << 8 | rank << 16 | u32{predicted_axes} << 24;
    const u64 fixed[] = {magic | u64{version} << 32 | u64{flags} << 48,
                         u64{kinds} << 32,
                         stream_bytes,
                         bits_of(bound),
                         bits_of(step),
                         bits_of(fill)};
    constexpr u32 kFixedPairs = kFixedBytes / 8;
    u32 sum = 0;
    for (u32 i = 0; i < kFixedPairs + rank; ++i) {
      const u64 pair = i < kFixedPairs ? fixed[i] : shape[i - kFixedPairs];
      sum += checksum_term(static_cast<u32>(pair), 2 * i) + checksum_term(static_cast<u32>(pair >> 32), 2 * i + 1);
    }
    return sum;
  }

  // Checks a header that was copied from the start of `available` bytes, with zeros for any that are missing.
  [[nodiscard]] KL_PORTABLE Fault check(u64 available) const {
    const u32 magic_seen = available < sizeof(magic) ? (1U << 8 * available) - 1 : ~0U;
    if (magic != (kMagic & magic_seen)) return kNotAStream;
    if (version > kVersion) return kTooNew;
    if (available < kFixedBytes) return kCut;
    if (version != kVersion || rank > kMostAxes) return kDamaged;
    if (available < static_cast<u64>(bytes())) return kCut;
    if (checksum != computed_checksum()) return kDamaged;
    if (flags != 0 || predicted_axes != 1 || !is_compressible(dtype())) return kTooNew;
    if (!has_sound_numbers()) return kDamaged;
    return available < stream_bytes ? kCut : kSound;
  }

  // Whether values [first, first + length) can be decoded to that type. `whole` is their count unless it is negative.
  [[nodiscard]] KL_PORTABLE bool holds(int wanted_dtype, i64 first, i64 length, i64 whole) const {
    return wanted_dtype == dtype() && first + length <= count() && (whole < 0 || whole == count());
  }

 private:
  [[nodiscard]] KL_PORTABLE bool has_sound_numbers() const {
    u64 room = kMostDecodedBytes / bytes_of_dtype(dtype());
    for (int axis = 0; axis < rank; ++axis) room /= greater<u64>(shape[axis], 1);
    if (room == 0) return false;
    const u64 least = chunks_start() + chunk_count(count()) * sizeof(ChunkHead);
    const double largest_step = dtype() == F64::kDtype ? Precision<double>::kLargest : Precision<float>::kLargest;
    return stream_bytes >= least && stream_bytes <= static_cast<u64>(most_stream_bytes()) && bound >= 0 &&
           bound <= Precision<double>::kLargest && step >= 0 && step <= largest_step;
  }
};

// A header that still lacks its size, bound, step, fill value and checksum.
template <class Extent>
KL_PORTABLE Header header_for(int dtype, int rank, const Extent* shape) {
  Header header{};
  header.magic = kMagic;
  header.version = kVersion;
  header.type_code = static_cast<u8>(dtype);
  header.type_bits = static_cast<u8>(dtype >> 8);
  header.rank = static_cast<u8>(rank);
  header.predicted_axes = 1;
  for (int axis = 0; axis < rank; ++axis) header.shape[axis] = shape[axis];
  return header;
}

}  // namespace kernlet::compressed
