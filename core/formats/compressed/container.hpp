// A compressed stream: a header, an index with the end of each chunk, and the chunks. docs/reference/stream-format.md
// specifies it.
#pragma once

#include "core/formats/compressed/brick_grid.hpp"

namespace kernlet::compressed {

constexpr u32 kMagic = 0x5A4C4B89;  // 0x89, then "KLZ".
constexpr int kVersion = 2;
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

// The same for a brick.
KL_PORTABLE bool is_brick_span(u64 start, u64 end, const BrickGrid& grid, int dtype) {
  return end >= start && end - start >= BrickHead::kShortBytes &&
         end - start <= static_cast<u64>(most_brick_bytes(grid.brick_values(), dtype)) && (start | end) % 4 == 0;
}

enum class Method : u8 {
  kFast,       // Version 1.
  kExponents,  // The same chunks without loss, which may also hold the tiles of exponents.hpp.
  kBricks      // Each entry of the index is a brick.
};

// The high level keeps the smaller of two streams. These are their sizes without header and index.
struct Contest {
  u64 brick_bytes;
  u64 chunk_bytes;

  // `handicap` is how much longer the index of the bricks is.
  [[nodiscard]] KL_PORTABLE bool have_bricks_won(i64 handicap) const {
    return static_cast<i64>(brick_bytes) + handicap < static_cast<i64>(chunk_bytes);
  }
};

// What one job of a decoder is to do.
struct Request {
  Selection wanted;
  i64 whole;           // The count of values that the stream must have, or -1.
  u64 capacity;        // The bytes that the caller has of the whole stream.
  i64 earlier_values;  // In the call's earlier outputs, which a fault's index counts too.
  i64 first_chunk;     // The first that is at hand.
  // Unless it is empty, only this box is decoded. Chunks count as one row of bricks.
  BrickBox part;
  Pitches pitches;  // Unless they are zeros, the output takes all of `part` like this.

  // The chunks to visit, if the stream has no bricks.
  [[nodiscard]] KL_PORTABLE i64 first_flat_chunk() const {
    return part.size() != 0 ? part.first[2] : wanted.begin() / kChunkLength;
  }
  [[nodiscard]] KL_PORTABLE i64 flat_chunks() const {
    return part.size() != 0 ? part.count[2] : (wanted.count == 0 ? 0 : chunk_count(wanted.end()) - first_flat_chunk());
  }
};

// The header as it is stored, except that a stream has only `rank` extents.
struct Header {
  static constexpr i64 kFixedBytes = 48;
  static constexpr u16 kIsComplex = 1;

  u32 magic;
  u16 version;
  u16 flags;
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
  [[nodiscard]] KL_PORTABLE Method method() const {
    return version == 1 ? Method::kFast : (predicted_axes == 1 ? Method::kExponents : Method::kBricks);
  }
  KL_PORTABLE void set_method(Method method) {
    version = method == Method::kFast ? 1 : 2;
    predicted_axes = method == Method::kBricks ? 3 : 1;
  }
  [[nodiscard]] KL_PORTABLE bool may_be_complex() const {
    return rank > 0 && shape[0] == 2 && bytes_of_dtype(dtype()) >= 4;
  }
  [[nodiscard]] KL_PORTABLE bool has_bricks() const { return method() == Method::kBricks; }
  [[nodiscard]] KL_PORTABLE BrickGrid grid() const { return BrickGrid::of(dtype(), rank, shape); }
  [[nodiscard]] KL_PORTABLE i64 chunks() const { return has_bricks() ? grid().count() : chunk_count(count()); }
  [[nodiscard]] KL_PORTABLE i64 chunks_start() const { return bytes() + kIndexEntryBytes * chunks(); }
  // Bricks are written only where they are smaller, so this holds for them too.
  [[nodiscard]] KL_PORTABLE i64 most_stream_bytes() const {
    return bytes() + kIndexEntryBytes * chunk_count(count()) + most_chunk_bytes(count(), dtype());
  }

  [[nodiscard]] KL_PORTABLE i64 count() const {
    u64 product = 1;
    KL_NO_UNROLL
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
    const auto add = [&](u64 pair, u32 i) {
      sum += checksum_term(static_cast<u32>(pair), 2 * i) + checksum_term(static_cast<u32>(pair >> 32), 2 * i + 1);
    };
    for (u32 i = 0; i < kFixedPairs; ++i) add(fixed[i], i);
    KL_NO_UNROLL
    for (u32 axis = 0; axis < rank; ++axis) add(shape[axis], kFixedPairs + axis);
    return sum;
  }

  // Checks a header that was copied from the start of `available` bytes, with zeros for any that are missing.
  [[nodiscard]] KL_PORTABLE Fault check(u64 available) const {
    const u32 magic_seen = available < sizeof(magic) ? (1U << 8 * available) - 1 : ~0U;
    if (magic != (kMagic & magic_seen)) return kNotAStream;
    if (version > kVersion) return kTooNew;
    if (available < kFixedBytes) return kCut;
    if (version == 0 || rank > kMostAxes) return kDamaged;
    if (available < static_cast<u64>(bytes())) return kCut;
    if (checksum != computed_checksum()) return kDamaged;
    if ((flags != 0 && !(flags == kIsComplex && may_be_complex())) || !has_known_method()) return kTooNew;
    if (!has_sound_numbers()) return kDamaged;
    return available < stream_bytes ? kCut : kSound;
  }

  [[nodiscard]] KL_PORTABLE bool holds(int wanted_dtype, const Selection& wanted, i64 whole) const {
    bool is_alike = wanted_dtype == dtype() && (whole < 0 || whole == count());
    if (!wanted.is_box()) return is_alike && wanted.first + wanted.count <= count();
    KL_NO_UNROLL
    for (int axis = 0; axis < rank; ++axis) is_alike &= static_cast<u64>(wanted.shape[axis]) == shape[axis];
    return is_alike && wanted.rank == rank;
  }

 private:
  [[nodiscard]] KL_PORTABLE bool has_known_method() const {
    if (!is_compressible(dtype())) return false;
    if (version == 2 && predicted_axes == 1) return bytes_of_dtype(dtype()) <= 2;
    return predicted_axes == (version == 1 ? 1 : 3) && !is_fp8(dtype());
  }

  [[nodiscard]] KL_PORTABLE bool has_sound_numbers() const {
    u64 room = kMostDecodedBytes / bytes_of_dtype(dtype());
    KL_NO_UNROLL
    for (int axis = 0; axis < rank; ++axis) room /= greater<u64>(shape[axis], 1);
    if (room == 0) return false;
    const u64 least =
        bytes() + chunks() * (kIndexEntryBytes + (has_bricks() ? BrickHead::kShortBytes : sizeof(ChunkHead)));
    const double largest_step = dtype() == F64::kDtype ? Precision<double>::kLargest : Precision<float>::kLargest;
    return stream_bytes >= least && stream_bytes <= static_cast<u64>(most_stream_bytes()) && bound >= 0 &&
           bound <= Precision<double>::kLargest && step >= 0 && step <= largest_step;
  }
};

// A header that still lacks its size, bound, step, fill value and checksum.
template <class Extent>
KL_PORTABLE Header header_for(int dtype, int rank, const Extent* shape, Method method = Method::kFast) {
  Header header{};
  header.magic = kMagic;
  header.set_method(method);
  header.type_code = static_cast<u8>(dtype);
  header.type_bits = static_cast<u8>(dtype >> 8);
  header.rank = static_cast<u8>(rank);
  for (int axis = 0; axis < rank; ++axis) header.shape[axis] = shape[axis];
  return header;
}

}  // namespace kernlet::compressed
