// The compressor's work on one chunk.
#pragma once

#include "core/cpu/compress/exponent_tiles.hpp"
#include "core/cpu/compress/tile_decoder.hpp"
#include "core/cpu/compress/tile_encoder.hpp"

namespace kernlet::cpu {

template <class Vectors>
struct ChunkKernel {
  static u32 checksum_of(const u8* chunk, int bytes, int64_t number) {
    u32 sum = compressed::chunk_number_term(number);
    for (int word = 1; word < bytes / 4; ++word)
      sum += compressed::checksum_term(load<u32>(chunk + sizeof(u32) * word), word);
    return sum;
  }

  template <class Real>
  static void summarize_tile(const ChunkValues& tile, Real fill, bool with_squares, compressed::Summary& summary) {
    using Integer = typename Precision<Real>::Integer;
    alignas(64) Real values[compressed::kTileLength];
    widen_tile<Vectors>(tile, values);
    Integer highest = 0;
    Integer lowest = ~Integer{0};
    Integer count = 0;
    for (int i = 0; i < tile.count; ++i) {
      const Integer counted = 0 - Integer{compressed::is_summarized(values[i], fill)};
      highest = greater<Integer>(highest, compressed::key_of(values[i]) & counted);
      lowest = lesser<Integer>(lowest, compressed::key_of(values[i]) | ~counted);
      count -= counted;
      values[i] = real_from_bits(bits_of(values[i]) & counted);
    }
    if (count == 0) return;
    const Real high = compressed::value_of_key(highest);
    const Real low = compressed::value_of_key(lowest);
    summary.largest_key = std::max(summary.largest_key, compressed::key_of<double>(high));
    summary.complement_of_smallest_key = std::max(summary.complement_of_smallest_key, ~compressed::key_of<double>(low));
    summary.count += count;
    if (!with_squares) return;
    const int exponent = std::max(compressed::exponent_of(high), compressed::exponent_of(low));
    u64 sum = 0;
    for (int i = 0; i < tile.count; ++i) {
      const u32 magnitude = compressed::aligned_magnitude(values[i], exponent);
      sum += u64{magnitude} * magnitude;
    }
    compressed::Summary::spread_squares<Real>(sum, exponent,
                                              [&](int limb, u64 amount) { summary.squares[limb] += amount; });
  }

  static void summarize(const ChunkValues& values, double fill, bool with_squares, compressed::Summary& summary) {
    for (int index = 0; values.tile(index).count > 0; ++index) {
      if (values.dtype == F64::kDtype) {
        summarize_tile(values.tile(index), fill, with_squares, summary);
      } else {
        summarize_tile(values.tile(index), static_cast<float>(fill), with_squares, summary);
      }
    }
  }

  template <class Real>
  static int encode_as(const ChunkValues& values, const ErrorBound& bound, int64_t number, u8* chunk) {
    TileEncoder<Vectors, Real> encoder(values.dtype, bound);
    compressed::ChunkHead head{};
    int bytes = sizeof(head);
    for (int index = 0; values.tile(index).count > 0; ++index) {
      const auto coded = bound.codes_exponents ? encode_exponents(values.tile(index), chunk + bytes) : std::nullopt;
      const compressed::TileDescriptor descriptor = coded ? *coded : encoder.encode(values.tile(index), chunk + bytes);
      head.descriptors[index] = descriptor.bits();
      bytes += descriptor.body_bytes;
    }
    store(chunk, head);
    store(chunk, checksum_of(chunk, bytes, number));
    return bytes;
  }

  static int encode(const ChunkValues& values, const ErrorBound& bound, int64_t number, u8* chunk) {
    return (values.dtype == F64::kDtype ? encode_as<double> : encode_as<float>)(values, bound, number, chunk);
  }

  template <class Real>
  static bool decode_as(const u8* chunk, int bytes, const compressed::Header& header, int64_t number,
                        const ChunkValues& values) {
    const auto head = load<compressed::ChunkHead>(chunk);
    if (head.checksum != checksum_of(chunk, bytes, number)) return false;
    TileDecoder<Vectors, Real> decoder(header.step);
    int start = sizeof(head);
    for (int index = 0; index < compressed::kChunkTiles; ++index) {
      const auto descriptor = compressed::TileDescriptor::from(head.descriptors[index]);
      const ChunkValues tile = values.tile(index);
      if (descriptor.body_bytes > bytes - start ||
          !descriptor.is_possible(tile.raw_bytes(), tile.dtype, header.version > 1))
        return false;
      if (!(descriptor.has_exponents() ? decode_exponents(descriptor, chunk + start, tile)
                                       : decoder.decode(descriptor, chunk + start, tile)))
        return false;
      start += descriptor.body_bytes;
    }
    return start == bytes;
  }

  static bool decode(const u8* chunk, int bytes, const compressed::Header& header, int64_t number,
                     const ChunkValues& values) {
    return (values.dtype == F64::kDtype ? decode_as<double> : decode_as<float>)(chunk, bytes, header, number, values);
  }

  static constexpr ChunkCodec kCodec = {checksum_of, summarize, encode, decode};
};

}  // namespace kernlet::cpu
