// The inner loops of matmul, and the layouts of their packed operands.
//
// With few tokens a vector holds neighbouring columns. With many it holds neighbouring tokens, and each weight is
// broadcast. The microkernel's register tile is then two vectors of tokens by a few rows, and its sums are
// [row][token].
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::cpu {

constexpr int kWidestVector = 16;  // In lanes of f32.
constexpr int kBatchTokens = 256;
// Rows that are a power of two apart would share cache sets.
constexpr int kAccumulatorPitch = kBatchTokens + kWidestVector;
constexpr int kTaskRows = 192;  // A multiple of a run, and of every tile's rows.

// With few tokens, this many rows by columns of weights are decoded into L1 at a time.
constexpr int kLineRows = 4;
constexpr int kLineLength = 1024;
// With many, a panel of weights has this many columns (BLIS's KC).
constexpr int kPanelColumns = 256;
constexpr int kPanelPitch = kPanelColumns + kWidestVector;
constexpr int kTransposedPitch = kTaskRows + kWidestVector;

// A row of 4-bit codes, in words of eight. It is a whole number of blocks, which have 2^`shift` words.
struct NibbleRow {
  const u8* codes;
  i64 words;
  const float* scales;  // Followed by a vector of zeros.
  int shift;
  const float* levels;
};

struct FloatLoops {
  // Adds the products of weights [kLineRows][kLineLength] and each token's x to sums [token][kLineRows]. `length` is of
  // whole runs.
  void (*multiply_lines)(const float* weights, const float* x, i64 x_pitch, int tokens, int length, float* sums);
  // For each vector of words, x has eight vectors: those for nibble 0 of each word, then for nibble 1, and so on.
  float (*multiply_nibbles)(const NibbleRow& row, const float* x);
  int tile_rows;
  // The microkernel, which adds to a tile's sums. x is [column][2 * lanes]. The weights are [row][kPanelPitch], or
  // transposed [column][kTransposedPitch].
  void (*multiply_tile)(const float* weights, bool is_transposed, const float* x, int columns, int tokens, float* sums);
};

// One token in 8 bits, filled up with zeros to a multiple of kWidestVector runs. A vector holds lanes / 4 half runs.
struct RoundedToken {
  signed char* codes;  // The runs' first halves fill one vector, and their second halves the next.
  int* bases;          // For each lane, the sum of its eight codes times minus the weights' zero.
  float* scales;       // For each lane, its run's scale.
  float* factors;      // For each eight runs: their scales, and then each scale times minus the sum of its codes.
};

// A run of a tile's tokens is these lines of two vectors: eight of four codes a token, and then as in RoundedToken.
enum RoundedLine : u8 { kBaseLine = 8, kScaleLine, kSumLine, kRoundedLines };

// Some runs of a row of weights. Its codes are laid out as RoundedToken's.
struct UnpackedRow {
  static constexpr int kMostRuns = 64;

  alignas(64) u8 codes[kMostRuns * kRunLength];
  float factors[4 * kMostRuns];  // The runs' scales and any minimums, as the format's reader gives them.
};

struct IntegerLoops {
  int zero;         // The code of a weight of 0, before any minimum.
  int block_runs;   // The runs in one of the format's blocks.
  int block_bytes;  // The bytes of a block.
  int tile_rows;
  float (*multiply_row)(const u8* row, i64 runs, const RoundedToken& x);
  void (*unpack)(const u8* blocks, int runs, UnpackedRow& row);
  void (*multiply_tile)(const UnpackedRow* rows, const u32* x, int runs, int tokens, float* sums);
};

}  // namespace kernlet::cpu
