#include "core/cpu/compress/exponent_tiles.hpp"

#include "core/formats/compressed/exponents.hpp"

namespace kernlet::cpu {
namespace {

using namespace compressed;

constexpr u64 kEachByte = 0x0101010101010101;

// A tile's values, taken apart. `low` holds the bits that have a word each, which in FP8 end with the sign.
struct Parts {
  u8 exponents[kTileLength];
  u8 high[kTileLength];
  u8 low[kTileLength];
};

// The word of each lane that holds one bit of its 32 bytes.
void store_bits(const u8* bytes, int bit, u8* to) {
  for (i64 i = 0; i < kTileLength / 8; ++i)
    to[i] = (load<u64>(bytes + 8 * i) >> bit & kEachByte) * 0x0102040810204080 >> 56;
}

void add_bits(const u8* from, int bit, u8* bytes) {
  for (i64 i = 0; i < kTileLength / 8; ++i) {
    const u64 spread = ((from[i] * kEachByte & 0x8040201008040201) + 0x7F * kEachByte) >> 7 & kEachByte;
    store(bytes + 8 * i, load<u64>(bytes + 8 * i) | spread << bit);
  }
}

// Word j of a lane holds the bytes of its values j, j + 8, j + 16 and j + 24.
template <class Move>
void for_each_byte(const Move& move) {
  for (int lane = 0; lane < kTileLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) move(lane * kLaneLength + 8 * i + j, 4 * (j * kTileLanes + lane) + i);
    }
  }
}

constexpr i64 kPlaneBytes = i64{4} * kTileLanes;

}  // namespace

std::optional<TileDescriptor> encode_exponents(const ChunkValues& tile, u8* body) {
  u16 values[kTileLength];
  if (is_fp8(tile.dtype)) {
    std::copy_n(tile.data, tile.count, values);
  } else {
    std::memcpy(values, tile.data, tile.count * sizeof(u16));
  }
  std::fill(values + tile.count, values + kTileLength, values[tile.count - 1]);
  u16 in_any = 0;
  for (const u16 value : values) in_any |= value;
  const bool is_short = tile.dtype == F16::kDtype && (in_any & 7) == 0;
  const ExponentLayout layout = ExponentLayout::of(tile.dtype, is_short);
  const int mantissa_bits = layout.mantissa_bits & 15;
  int alike_pairs = 0;
  for (int i = 0; i < kTileLength; i += kGroupLength)
    alike_pairs += (values[i] ^ values[i + 1]) >> mantissa_bits == 0 ? 1 : 0;
  if (!is_fp8(tile.dtype) && is_predictable(alike_pairs, in_any, tile.dtype)) return std::nullopt;

  Parts parts;
  const int low_bits = mantissa_bits % 7;
  const auto exponent_mask = static_cast<u8>((1 << layout.exponent_bits) - 1);
  const auto low_mask = static_cast<u8>((1 << low_bits) - 1);
  for (int i = 0; i < kTileLength; ++i) {
    parts.exponents[i] = static_cast<u16>(values[i] >> mantissa_bits) & exponent_mask;
    parts.high[i] = (values[i] >> 8 & 0x80) | (static_cast<u16>(values[i] >> low_bits) & 0x7F);
    parts.low[i] = (values[i] & low_mask) | ((values[i] & 0x80) != 0 ? low_mask + 1 : 0);
  }
  int sum = 0;
  int count = 0;
  for (const u8 exponent : parts.exponents) {
    sum += exponent;
    count += exponent != 0 ? 1 : 0;
  }
  const ExponentCode code = ExponentCode::fitting(sum, count);
  u8 digits[kTileLength];
  const auto top = static_cast<u8>(code.top);
  for (int i = 0; i < kTileLength; ++i)
    digits[i] = parts.exponents[i] > top ? kEscape : std::min<u8>(top - parts.exponents[i], kEscape);
  if (layout.body_bytes(0) > most_packed_bytes(tile.raw_bytes())) return std::nullopt;
  store_bits(digits, 0, body);
  store_bits(digits, 1, body + kPlaneBytes);

  u8 tail[kTileLength * 4 + 16];
  u8* next = tail;
  u64 pending = code.top | (is_short ? ExponentLayout::kShortFlag : 0);
  int held = 8;
  int ranks[256];
  std::ranges::fill(ranks, kNoRank);
  for (int exponent = std::max(code.top - kLastRank, 0); exponent <= std::min(code.top + kMostAbove, 255); ++exponent)
    ranks[exponent] = code.rank_of(exponent);
  ranks[0] = code.rank_of(0);
  for (i64 first = 0; first < kTileLength; first += 64) {
    for (u64 left = load<u64>(body + first / 8) & load<u64>(body + kPlaneBytes + first / 8); left != 0;
         left &= left - 1) {
      const int rank = ranks[parts.exponents[first + std::countr_zero(left)]];
      if (rank == kNoRank) return std::nullopt;
      pending |= u64{1} << (held + rank);
      held += rank + 1;
      store(next, pending);
      next += held / 8;
      pending >>= held & ~7;
      held &= 7;
    }
  }
  store(next, pending);
  const int bytes = layout.body_bytes(static_cast<int>(next - tail - 1) * 8 + held);
  if (bytes > most_packed_bytes(tile.raw_bytes())) return std::nullopt;

  u8* plane = body + 2 * kPlaneBytes;
  if (layout.byte_words != 0) for_each_byte([&](int value, int stored) { plane[stored] = parts.high[value]; });
  plane += layout.byte_words * kPlaneBytes;
  u8* const bit_planes = body + bytes - layout.bit_words * kPlaneBytes;
  std::memcpy(plane, tail, bit_planes - plane);
  for (int bit = 0; bit < layout.bit_words; ++bit) store_bits(parts.low, bit, bit_planes + bit * kPlaneBytes);
  return TileDescriptor::of_exponents(bytes, code.has_zeros);
}

bool decode_exponents(const TileDescriptor& descriptor, const u8* body, const ChunkValues& tile) {
  if (descriptor.body_bytes < ExponentLayout::of(tile.dtype, true).body_bytes(0)) return false;
  const u8* const tail = body + i64{4} * ExponentLayout::of(tile.dtype).words_before_tail();
  const bool is_short = tile.dtype == F16::kDtype && (tail[0] & ExponentLayout::kShortFlag) != 0;
  const ExponentLayout layout = ExponentLayout::of(tile.dtype, is_short);
  if (descriptor.body_bytes < layout.body_bytes(0)) return false;
  const u8* const bit_planes = body + descriptor.body_bytes - layout.bit_words * kPlaneBytes;
  const ExponentCode code{tail[0] - (is_short ? ExponentLayout::kShortFlag : 0), descriptor.kind != TileKind::kSteps};

  Parts parts{};
  add_bits(body, 0, parts.exponents);
  add_bits(body + kPlaneBytes, 1, parts.exponents);
  for (u8& exponent : parts.exponents) exponent = code.top - exponent;
  u8 of_rank[32];
  for (int rank = 0; rank < 32; ++rank) of_rank[rank] = code.exponent_of(rank);
  // The nth set bit of the tail ends the rank of the nth escape.
  u16 ends[kTileLength + 33];
  int found = 0;
  ends[0] = 7;
  for (const u8* word = tail; word < bit_planes; word += sizeof(u32)) {
    for (u32 left = load<u32>(word) & (word == tail ? ~0xFFU : ~0U); left != 0; left &= left - 1)
      ends[++found] = 8 * (word - tail) + std::countr_zero(left);
    if (found > kTileLength || (word != tail && load<u32>(word) == 0)) return false;
  }
  int escapes = 0;
  for (i64 first = 0; first < kTileLength; first += 64) {
    const u64 mask = load<u64>(body + first / 8) & load<u64>(body + kPlaneBytes + first / 8);
    if (escapes + std::popcount(mask) > found) return false;
    for (u64 left = mask; left != 0; left &= left - 1, ++escapes)
      parts.exponents[first + std::countr_zero(left)] = of_rank[(ends[escapes + 1] - ends[escapes] - 1) & 31];
  }
  if (escapes != found) return false;

  const u8* const bytes = body + 2 * kPlaneBytes;
  if (layout.byte_words != 0) for_each_byte([&](int value, int stored) { parts.high[value] = bytes[stored]; });
  for (int bit = 0; bit < layout.bit_words; ++bit) add_bits(bit_planes + bit * kPlaneBytes, bit, parts.low);
  const int mantissa_bits = layout.mantissa_bits & 15;
  const int low_bits = mantissa_bits % 7;
  const auto exponent_mask = static_cast<u8>((1 << layout.exponent_bits) - 1);
  const auto low_mask = static_cast<u8>((1 << low_bits) - 1);
  u16 values[kTileLength];
  for (int i = 0; i < kTileLength; ++i) {
    values[i] = (parts.exponents[i] & exponent_mask) << mantissa_bits | (parts.high[i] & 0x80) << 8 |
                (parts.high[i] & 0x7F) << low_bits | (parts.low[i] & low_mask) | (parts.low[i] > low_mask ? 0x80 : 0);
  }
  if (is_fp8(tile.dtype)) {
    std::copy_n(values, tile.count, tile.data);
  } else {
    std::memcpy(tile.data, values, tile.count * sizeof(u16));
  }
  return true;
}

}  // namespace kernlet::cpu
