// A tile of weights, whose exponents have a prefix code and whose other bits are stored as they are.
//
// An exponent is counted down from the tile's `top`. The first three take a digit of two bits. Digit 3 is an escape,
// and the exponent's rank then follows in unary, in the tile's tail.
#pragma once

#include "core/formats/compressed/tile.hpp"

namespace kernlet::compressed {

constexpr int kEscape = 3;
constexpr int kLastRank = 30;
constexpr int kNoRank = 1 << 15;  // Larger than any tail.
constexpr int kMostAbove = 6;

// A lane's 32 values are stored in words, which lie 32 words apart: the digits' low bits, their high bits, and the
// `byte_words` that hold a sign and seven bits of each value. After the tail comes one word for each other bit.
struct ExponentLayout {
  static constexpr int kShortFlag = 0x80;  // In f16's first byte of the tail: the lowest three bits are zeros.

  int mantissa_bits;
  int exponent_bits;
  int byte_words;
  int bit_words;

  static KL_PORTABLE constexpr ExponentLayout of(int dtype, bool is_short = false) {
    if (dtype == Bf16::kDtype) return {7, 8, 8, 0};
    if (dtype == F16::kDtype) return {10, 5, 8, is_short ? 0 : 3};
    return dtype == F8E4m3::kDtype ? ExponentLayout{3, 4, 0, 4} : ExponentLayout{2, 5, 0, 3};
  }

  [[nodiscard]] KL_PORTABLE constexpr int words_before_tail() const { return kTileLanes * (2 + byte_words); }
  [[nodiscard]] KL_PORTABLE constexpr int body_bytes(int rank_bits) const {
    return 4 * (words_before_tail() + kTileLanes * bit_words + (8 + rank_bits + 31) / 32);
  }
};

struct ExponentCode {
  int top;
  bool has_zeros;  // Exponent 0 has the first rank, and not the last.

  // From the sum of a tile's exponents, and the number that are not 0.
  static KL_PORTABLE ExponentCode fitting(int sum, int count) {
    return {count == 0 ? 0 : lesser((4 * sum + 9 * count) / (4 * count), 255), count < kTileLength - kTileLength / 64};
  }

  // Every fifth rank is above the top.
  [[nodiscard]] KL_PORTABLE int rank_of(int exponent) const {
    const int below = top - exponent - kEscape;
    const int above = exponent - top;
    if (exponent == 0 && (has_zeros || below > 23)) return has_zeros ? 0 : kLastRank;
    if (below > 23 || above > kMostAbove) return kNoRank;
    return (above > 0 ? 5 * above - 2 : below + (below + 1) / 4) + (has_zeros ? 1 : 0);
  }

  [[nodiscard]] KL_PORTABLE int exponent_of(int rank) const {
    if (rank == (has_zeros ? 0 : kLastRank)) return 0;
    rank -= has_zeros ? 1 : 0;
    return rank % 5 == 3 ? top + (rank + 2) / 5 : top - kEscape - rank + (rank + 1) / 5;
  }
};

// Whether a tile of 16-bit values is left to the usual prediction. Each lane compares values 8k and 8k + 1 for
// `alike_pairs`, by their sign and exponent. `in_any` has the bits that are set in any value.
KL_PORTABLE bool is_predictable(int alike_pairs, u32 in_any, int dtype) {
  return 2 * alike_pairs > kTileGroups || (in_any & (dtype == F16::kDtype ? 15 : 1)) == 0;
}

}  // namespace kernlet::compressed
