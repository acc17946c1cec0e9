// A method of multiplying a batch of tokens: how it packs them in the scratch, and how it multiplies rows of weights.
#pragma once

#include "core/cpu/matmul/operands.hpp"

namespace kernlet::cpu {

struct Batch {
  const MatmulOperands& op;
  const Variant& variant;
  u8* memory;  // The packed tokens.
  i64 first;
  int count;

  // The columns of a token that is not in a tile, filled up to whole vectors of its layout. Only rows that fill a
  // vector of words are multiplied as nibbles.
  static constexpr i64 kWordColumns = i64{8} * kWidestVector;
  [[nodiscard]] static i64 padded(i64 columns, bool is_rounded) {
    if (is_rounded) return round_up<i64>(columns, i64{kWidestVector} * kRunLength);
    return round_up<i64>(columns, columns < kWordColumns ? kRunLength : kWordColumns);
  }
  [[nodiscard]] int tile_tokens() const { return 2 * variant.lanes; }
};

// One thread's accumulators, and its panel of decoded weights.
struct ThreadBuffers {
  alignas(64) float sums[kTaskRows * kAccumulatorPitch];
  union {
    alignas(64) float panel[kPanelColumns * kTransposedPitch];
    UnpackedRow rows[kTaskRows / 16];
  };
};

struct Method {
  bool is_by_tiles;
  // Packs one token, or by tiles those of one tile.
  void (*pack)(const Batch& batch, int token);
  // Multiplies at most kTaskRows. It adds to the thread's sums, which by tiles are [row][kAccumulatorPitch], and
  // otherwise [token][kTaskRows].
  void (*multiply)(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers);
};

// A batch with more tokens than these goes by tiles.
constexpr int kMostFewTokens = 8;
constexpr int kMostFewRoundedTokens = 3;

Method float_method(const Batch& batch);
Method integer_method(const Batch& batch);

}  // namespace kernlet::cpu
