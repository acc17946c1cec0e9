// The arguments of the sparse kernels, and the words that their rows use.
#pragma once

#include "core/formats/sparse/piece.hpp"
#include "plugins/families/sparse/kernels/tile.hpp"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

// Integers of kBits. The kernel learns at run time whether they are signed.
template <int kBits>
struct Integers {
  static constexpr int kDtype = sparse::integer_type(kBits, true);
};

// The left operand of a tiled product: a sparse matrix expanded to a dense panel, or 2:4 as it is stored.
struct Expanded {
  static constexpr int kDtype = 0;
};
struct TwoOfFour {
  static constexpr int kDtype = 0;
};

constexpr int kChunkBytes = 16;         // What a lane moves with one instruction.
constexpr i64 kMostPlaneTerms = 32768;  // An int32 accumulator holds this many products of two bytes.

struct SparseArguments {
  sparse::Product product;
  Report* report;
  // The warps or threads that share a band's work.
  i64 parts;
  // If this is set, spmm_general computes only the bands that it marks.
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

// arrange_lines copies matrices so that their lines are whole, aligned chunks that end in zeros. It widens 4-bit
// values to bytes.
struct ArrangeArguments {
  static constexpr int kSide = 128;  // A block writes this many bytes of each of its lines.

  sparse::Matrices from;  // `by_columns` asks for a transposition.
  u8* to;
  i64 pitch;
  i64 lines;
  i64 length;         // The values in a line.
  u32 blocks_along;   // The blocks along a line.
  u32 blocks_across;  // The blocks across a matrix's lines.

  [[nodiscard]] KL_PORTABLE int value_bytes() const { return sparse::bits_in(from.dtype) == 16 ? 2 : 1; }
  [[nodiscard]] KL_PORTABLE int block_lines() const { return from.by_columns ? kSide / value_bytes() : 32; }
};

// expand_bands writes a sparse matrix as dense rows of that form. It marks each band that is faulty, or whose
// columns do not rise.
struct ExpandArguments {
  sparse::Pattern pattern;
  sparse::Matrices values;
  u8* to;
  i64 pitch;
  u8* marks;
  Report* report;
};

// A matrix whose rows are whole, aligned chunks.
struct Lines {
  const u8* data;
  i64 pitch;
  int count;
  int bytes;
  bool is_signed;
};

enum PanelMap : u8 { kMapOfA, kMapOfB, kMapOfMetadata, kPanelMaps };

// A tiled product computes c = a * b^T. Both operands are K-major.
struct PanelArguments {
  TensorMap maps[kPanelMaps];  // Hopper's TMA descriptors, by PanelMap.
  Lines a;
  Lines b;
  const u32* metadata;      // For 2:4 only.
  i64 slots;                // The values that 2:4 keeps of a row.
  i64 first_metadata_word;  // Where the metadata starts in the caller's indices, for reports.
  sparse::Output c;
  // If this is set, the epilogue marks each band with a result that is not finite: a zero of the expansion may have
  // met an infinity.
  u8* marks;
  int vector_shift;
  int k_tiles;    // The mainloop's steps, each 128 bytes of b's rows.
  u32 row_tiles;  // Counts pairs of tiles where a cluster multicasts b.
  u32 column_tiles;
  u32 clusters;
  Report* report;
};

}  // namespace kernlet::kernels
