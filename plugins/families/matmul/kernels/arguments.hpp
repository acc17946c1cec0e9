// What the host passes to the matmul kernels, and the words that they all use:
//   token   a row of x and of y (GEMM's M)
//   row     a row of w, and so a column of y (N)
//   column  an index along K
//   slab    16 rows of weights: the A operand of one warp's mma
//   chunk   16 bytes: the unit of cp.async, ldmatrix and the swizzles
//   run     32 consecutive values of a row. Most formats have at most one scale for it.
//   k-tile  128 bytes of K of each token or row: 64 values of 16 bits, or 128 of 8
//   step    the part of K in one mainloop iteration. In the tiled kernels, 256 columns if w is decoded, or else a
//   k-tile.
#pragma once

#include "core/formats/floats.hpp"
#include "core/formats/weights.hpp"
#include "plugins/families/matmul/kernels/tile.hpp"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

// The longest K of a kernel that decodes weights. Its offsets within a tile must fit 32 bits.
constexpr i64 kMostFusedColumns = i64{1} << 20;

// An entry of the tile list of a grouped (mixture-of-experts) matmul. Unused entries have no tokens.
struct TokenTile {
  int first;
  int tokens;
  int expert;
};

// The scales of an 8-bit or split operand, whose blocks are whole k-tiles wide.
struct ScaleGrid {
  const float* values;
  u32 first_row;  // The operand's first row in the tensor that the scales belong to.
  u32 block_rows;
  u32 block_k_tiles;
  u32 per_row;

  [[nodiscard]] KL_PORTABLE const float* of_row(u32 row) const {
    row += first_row;
    return values + u64{block_rows == 1 ? row : row / block_rows} * per_row;
  }
  [[nodiscard]] KL_PORTABLE u32 column_of(u32 k_tile) const {
    return block_k_tiles == 1 ? k_tile : k_tile / block_k_tiles;
  }
  [[nodiscard]] KL_PORTABLE const float* at(u32 row, u32 k_tile) const { return of_row(row) + column_of(k_tile); }
};

// y[tokens, rows] = x[tokens, columns] times w[rows, columns] transposed.
struct MatmulArguments {
  const void* x;
  Weights w;  // Plain weights take the place of the codes. The experts' rows follow one another.
  void* y;
  const void* bias;  // Null if there is none.
  i64 tokens;
  i64 rows;
  i64 columns;
  i64 x_stride;  // In values.
  i64 y_stride;
  i64 w_pitch;      // In bytes.
  i64 bias_stride;  // In values, from one expert's bias to the next.
  int y_dtype;
  int bias_dtype;
  int w_dtype;  // The type of plain weights.
  bool transposed;
  bool accumulates;    // The result is added to y.
  bool vector_stores;  // y is aligned for stores of four values.
  bool weights_ready;  // No unfinished kernel writes w or the tile list, so both may be read before the PDL wait.

  // The tile list is null without experts. With it, `w` and the bias hold `experts` experts, from `first_expert` on.
  const TokenTile* tile_list;
  int first_expert;
  int experts;

  // Block b takes tokens by b % token_blocks, so that blocks that share weights run together, and rows by
  // b / token_blocks. The first `taller_blocks` of those have one row more than `block_rows`.
  u32 token_blocks;
  u32 block_rows;
  u32 taller_blocks;

  // For decoders.
  u32 scales_per_row;    // Where a format's blocks cross the ends of rows, this counts runs.
  u32 group_multiplier;  // Divides by a group's length: a run's group is run * this / 2^31.
  bool scale_per_run;    // The two runs of a k-tile may differ in scale.

  // For products of 8-bit or split operands.
  ScaleGrid x_scales;
  ScaleGrid w_scales;
  float scale_factor;       // A constant that multiplies both scales.
  bool scale_per_k_tile;    // The scales may change with every k-tile.
  bool slab_has_one_scale;  // The scales change with the k-tile, and a slab's 16 rows share one.

  [[nodiscard]] KL_PORTABLE float bias_at(int expert, i64 row) const {
    return bias != nullptr ? load_float(bias, bias_dtype, expert * bias_stride + row) : 0.0F;
  }

  // The value to store for a sum: with the bias, and with y if the call accumulates.
  [[nodiscard]] KL_PORTABLE float output_of(int expert, i64 token, i64 row, float sum) const {
    if (bias != nullptr) sum += bias_at(expert, row);
    return accumulates ? sum + load_float(y, y_dtype, token * y_stride + row) : sum;
  }
};

struct OutlierArguments {
  MatmulArguments matmul;
  const u32* outliers;  // A bit for each column.
  int x_dtype;
};

struct ListArguments {
  const void* counts;  // The tokens of each expert.
  TokenTile* list;
  Report* report;
  i64 all_tokens;
  i64 first_token;  // The list covers `tokens` tokens from this one on, and numbers them from 0.
  i64 tokens;
  i64 capacity;  // The list's entries.
  int experts;
  int tile_tokens;
  int short_tokens;     // Tiles with no more tokens come last, so that persistent blocks end together.
  bool wide_counts;     // The counts have 64 bits.
  bool may_fall_short;  // Tokens may be left over, whose outputs stay as they are.
  // The listed tokens' outputs, which become NaN if the counts are faulty.
  void* y;
  i64 y_stride;
  i64 rows;
  int y_dtype;
};

struct CopyArguments {
  const u8* from;
  u8* to;
  const u32* order;  // For reorder_inputs: where each column is stored.
  Report* report;
  i64 rows;
  i64 columns;
  i64 from_pitch;
  i64 to_pitch;
  int value_bytes;      // For align_rows.
  int from_dtype;       // For the kernels that convert.
  int w_format;         // For round_rows_to_fp8: the format whose order of columns a run takes.
  i64 expert_rows = 0;  // For scale_columns.
};

// A copy that has a scale for each row holds whole runs, and then the scale in a cache line of its own.
KL_PORTABLE constexpr i64 scaled_row_bytes(i64 columns, i64 value_bytes) {
  return round_up<i64>(round_up<i64>(columns, kRunLength) * value_bytes, kKTileBytes);
}
constexpr int kRowScaleBytes = 128;

// The order of a grid's tiles, for reuse in the L2 cache. A group is some tiles of tokens, which vary fastest, by all
// tiles of rows. The last group may be narrower.
struct Rasterization {
  u32 token_tiles;
  u32 group_tiles;
  u32 group_items;  // The work items of a whole group.

  struct Place {
    u32 token_tile;
    u32 row_tile;
  };
  [[nodiscard]] KL_PORTABLE Place place_of(u32 item) const {
    if (token_tiles <= 1) return {0, item};
    const u32 group = item / group_items;
    const u32 in_group = item - group * group_items;
    const u32 width = lesser(group_tiles, token_tiles - group * group_tiles);
    const u32 row_tile = in_group / width;
    return {group * group_tiles + in_group - row_tile * width, row_tile};
  }
};

// The tile of y that one block computes. It may have no tokens.
struct WorkTile {
  i64 first_token;
  i64 first_row;
  int tokens;
  int rows;
  int expert = 0;  // Counted from the first that `w` holds.

  KL_PORTABLE WorkTile(const MatmulArguments& args, u32 token_block, int most_tokens, i64 first_row, int rows)
      : first_token(i64{token_block} * most_tokens),
        first_row(first_row),
        tokens(static_cast<int>(lesser<i64>(args.tokens - first_token, most_tokens))),
        rows(rows) {
    if (args.tile_list == nullptr) return;
    const TokenTile entry = args.tile_list[token_block];
    expert = entry.expert - args.first_expert;
    first_token = entry.first;
    tokens = expert >= 0 && expert < args.experts ? entry.tokens : 0;
  }

  KL_PORTABLE WorkTile(int tokens, i64 first_row, int rows)
      : first_token(0), first_row(first_row), tokens(tokens), rows(rows) {}

  static KL_PORTABLE WorkTile of_block(const MatmulArguments& args, u32 block, int most_tokens) {
    const u32 row_block = args.token_blocks == 1 ? block : block / args.token_blocks;
    const bool taller = row_block < args.taller_blocks;
    const i64 first_row = i64{row_block} * args.block_rows + (taller ? row_block : args.taller_blocks);
    return {args, block - row_block * args.token_blocks, most_tokens, first_row,
            static_cast<int>(lesser<i64>(args.block_rows + (taller ? 1 : 0), args.rows - first_row))};
  }

  // For a kernel that takes all the tokens, and no experts.
  static KL_PORTABLE WorkTile of_whole_rows(const MatmulArguments& args, u32 block) {
    const u32 first_row = block * args.block_rows;
    return {static_cast<int>(args.tokens), first_row,
            static_cast<int>(lesser(args.block_rows, static_cast<u32>(args.rows) - first_row))};
  }

  [[nodiscard]] KL_PORTABLE i64 first_weight_row(const MatmulArguments& args) const {
    return expert * args.rows + first_row;
  }

  // `token` and `row` count from the tile's first.
  KL_PORTABLE void store_output(const MatmulArguments& args, int token, int row, float sum) const {
    store_float(args.y, args.y_dtype, (first_token + token) * args.y_stride + first_row + row,
                args.output_of(expert, first_token + token, first_row + row, sum));
  }
};

}  // namespace kernlet::kernels
