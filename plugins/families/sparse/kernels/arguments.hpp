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
  int ways;  // The lanes of spmm_general, or the warps of spmm_vectors, that share an output's entries. A power of two.
};

constexpr int kGroupLanes = 8;       // The lanes that share an entry, where the kernel fixes their number.
constexpr int kEntriesInFlight = 8;  // The rows of b that a lane of a CSR kernel loads before it uses the first.

// A slice is the columns of b that one group of lanes takes.
struct RowsArguments {
  // The shared memory has each warp's sums, and then the number of long rows and a list of them.
  static constexpr int kWarpBytes = kGroupLanes * 2 * kChunkBytes;
  static KL_PORTABLE constexpr int sums_bytes(int threads) { return threads / kWarpSize * kWarpBytes; }
  static KL_PORTABLE constexpr int shared_bytes(int threads) { return sums_bytes(threads) + 2 * (threads + 2); }

  sparse::Product product;
  Report* report;
  u32 row_blocks;
  u32 slices;
  u32 longest_row;  // That a team takes.
  int team_shift;   // The logarithm of the threads that share a row.
  bool is_plain;    // c has b's type and no scales, and takes each lane's sums in one store.
};

// The merge path lists each row and then its entries. It is cut into equal runs, one for each block of
// spmm_merge or each warp of spmv_merge.
struct MergeArguments {
  static constexpr int kTileItems = 2048;  // The part of a run that a block holds in shared memory at a time.

  sparse::Product product;
  Report* report;
  i64 run_items;  // 0 if only the offsets tell how many entries the piece has.
  u32 runs;
  u32 slices;
  int group_shift;  // The logarithm of the lanes that share an entry.
  bool is_plain;    // As in RowsArguments.
  // Each run's sums for the row that an earlier run began, and for the row that a later one ends. Both are
  // [batches, runs, length].
  u8* heads;
  u8* tails;
  i64* head_rows;  // [runs]. It is -1 if no such row ends in the run.
};

// pack_bands sorts each band's entries by slab, and writes them as steps of 32 for spmm_slabs. A step has the lanes'
// mma fragments of the values, and then a u16 for each entry: its row's first chunk in the stage, in 16-byte units.
struct PackedBands {
  static constexpr int kMostSlabs = kWarpSize;
  static constexpr int kMostSlots = 1024;  // pack_bands itself multiplies a band with more entries in one slab.
  static constexpr int kBoxRows = 64;      // The rows of b that one TMA copy moves.
  static constexpr int kBanks = 8;         // A row's chunks are in the banks that its number modulo this decides.

  static constexpr u32 kDone = ~0U;

  u8* steps;
  u8* counts;        // [bands, kMostSlabs]: the steps in each slab.
  u32* first_steps;  // [bands]. It is kDone for a band that pack_bands has multiplied.
  int slabs;
  int slab_rows;  // After them a stage has kBanks rows of zeros, which pad a step.
  int stages;

  static KL_PORTABLE constexpr int fragment_bytes(int dtype) { return sparse::is_integer(dtype) ? 8 : 16; }
  static KL_PORTABLE constexpr int step_bytes(int dtype) { return kWarpSize * (fragment_bytes(dtype) + 2); }
  // Entries i and i + 16 have their u16 in one word.
  static KL_PORTABLE constexpr int place_of(int entry) { return entry % 16 * 2 + entry / 16; }
  // Each slab may add one step that is not full.
  [[nodiscard]] KL_PORTABLE i64 first_step(i64 band, i64 first_entry) const {
    return first_entry / kWarpSize + band * slabs;
  }
};

struct PackArguments {
  sparse::Product product;
  PackedBands packed;
  Report* report;
};

struct SlabArguments {
  TensorMap b_map;
  sparse::Product product;
  PackedBands packed;
  Report* report;
  u32 band_tiles;  // Counts pairs of tiles, which a cluster takes together.
  u32 column_tiles;
  u32 clusters;
};

// The grid of spmm_stream is [passes over b's columns, parts of K, row_blocks].
struct StreamArguments {
  static constexpr int kWarpDepth = 2 * sparse::two_of_four::kScaledSlots;  // The columns of a that a warp takes.

  sparse::Product product;
  Report* report;
  float* partials;      // [parts, length, rows], if there are several parts.
  i64 output_steps[2];  // The bytes from one row of c to the next, and from one column to the next.
  u32 row_blocks;
  u32 parts;
  int tiles_per_round;  // The tiles whose warps' sums fit the shared memory together.
  int warp_bytes;       // Each warp's share of that memory.
  int block_tiles;      // The tiles of one of the row blocks.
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

  [[nodiscard]] KL_PORTABLE int value_bytes() const { return greater(sparse::bits_in(from.dtype) / 8, 1); }
  [[nodiscard]] KL_PORTABLE int block_lines() const { return from.by_columns ? kSide / value_bytes() : 32; }
};

// expand_bands writes a sparse matrix as dense rows of that form, and in b's type if that is a float. It marks each
// band that is faulty, or whose columns do not rise. widen_values only converts the values of 2:4.
struct ExpandArguments {
  sparse::Product product;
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
