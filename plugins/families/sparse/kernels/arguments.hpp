// The arguments of the sparse kernels, and the words that their rows use.
#pragma once

#include "core/formats/sparse/piece.hpp"
#include "plugins/families/sparse/kernels/tile.hpp"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

// Signed or unsigned, told apart at run time.
template <int kBits>
struct Integers {
  static constexpr int kDtype = sparse::integer_type(kBits, true);
};

// The left operand of a tiled product.
struct Expanded {
  static constexpr int kDtype = 0;
};
struct TwoOfFour {
  static constexpr int kDtype = 0;
};

constexpr int kChunkBytes = 16;         // What a lane moves at once.
constexpr i64 kMostPlaneTerms = 32768;  // So many products of two bytes fit an int32.

struct SparseArguments {
  sparse::Product product;
  Report* report;
  // A band's work is shared by this many warps or threads.
  i64 parts;
  // For the general SpMM: if set, it does only the bands that are marked here.
  const u8* marked;
};

struct SoftmaxArguments {
  sparse::Softmax softmax;
  Report* report;
};

struct AttentionArguments {
  sparse::Attention attention;
  Report* report;
};

// Copies matrices so that their lines are whole, aligned chunks that end in zeros. 4-bit values become bytes.
struct ArrangeArguments {
  static constexpr int kSide = 128;  // A block makes so many bytes of each of its lines.

  sparse::Matrices from;  // By columns if its lines cross those to make.
  u8* to;
  i64 pitch;
  i64 lines;
  i64 length;  // In values.
  u32 blocks_along;
  u32 blocks_across;

  [[nodiscard]] KL_PORTABLE int value_bytes() const { return sparse::bits_in(from.dtype) == 16 ? 2 : 1; }
  [[nodiscard]] KL_PORTABLE int block_lines() const { return from.by_columns ? kSide / value_bytes() : 32; }
};

// Writes a sparse matrix's rows in full, in the same way. A band that is faulty, or whose columns do not rise, is
// marked.
struct ExpandArguments {
  sparse::Pattern pattern;
  sparse::Matrices values;
  u8* to;
  i64 pitch;
  u8* marks;
  Report* report;
};

// Rows of whole, aligned chunks.
struct Lines {
  const u8* data;
  i64 pitch;
  int count;
  int bytes;
  bool is_signed;
};

// c = a times b transposed.
struct PanelArguments {
  TensorMap maps[3];  // For Hopper: of a, b and the places.
  Lines a;
  Lines b;
  const u32* places;  // Of 2:4.
  i64 slots;
  i64 first_word;  // Where the places start in the caller's indices.
  sparse::Output c;
  // If set, a band with a sum that is not finite is marked: a zero of the expansion may have met an infinity.
  u8* marks;
  int vector_shift;
  int steps;      // Of 128 bytes of b.
  u32 row_tiles;  // Pairs of them, where blocks share b.
  u32 column_tiles;
  u32 clusters;
  Report* report;
};

}  // namespace kernlet::kernels
