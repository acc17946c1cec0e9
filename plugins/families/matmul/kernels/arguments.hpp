// What the host passes to the matmul kernels.
#pragma once

#include "core/formats/floats.hpp"
#include "core/formats/weights.hpp"
#include "plugins/families/matmul/kernels/tile.hpp"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

// Offsets inside a block's rows are 32-bit.
constexpr i64 kMostFusedColumns = i64{1} << 20;

// Tokens of one expert. Those past the last tile have none.
struct TokenTile {
  int first;
  int tokens;
  int expert;
};

// The scales of an 8-bit operand, whose blocks are whole boxes wide.
struct ScaleGrid {
  const float* values;
  u32 first_row;  // Of the operand, within the tensor that the scales belong to.
  u32 block_rows;
  u32 block_boxes;
  u32 per_row;

  [[nodiscard]] KL_PORTABLE const float* of_row(u32 row) const {
    row += first_row;
    return values + u64{block_rows == 1 ? row : row / block_rows} * per_row;
  }
  [[nodiscard]] KL_PORTABLE u32 column_of(u32 box) const { return block_boxes == 1 ? box : box / block_boxes; }
  [[nodiscard]] KL_PORTABLE const float* at(u32 row, u32 box) const { return of_row(row) + column_of(box); }
};

// y[tokens, rows] = x[tokens, columns] times w[rows, columns] transposed.
struct MatmulArguments {
  const void* x;
  Weights w;  // Plain values are its codes. Each expert's rows follow those of the one before.
  void* y;
  const void* bias;  // Null if there is none.
  i64 tokens;
  i64 rows;
  i64 columns;
  i64 x_stride;  // In values.
  i64 y_stride;
  i64 w_pitch;      // In bytes.
  i64 bias_stride;  // Between experts.
  int y_dtype;
  int bias_dtype;
  int w_dtype;  // Of plain values.
  bool transposed;
  bool accumulates;
  bool writes_fours;   // Each four outputs of a token are aligned to their size.
  bool weights_ready;  // No unfinished kernel writes them, or the tile list.

  // Null without experts. `w` and the bias then hold `experts` of them, from the first on.
  const TokenTile* tile_list;
  int first_expert;
  int experts;

  // Block b takes tokens by b % token_blocks, so that blocks that share weights run together, and rows by
  // b / token_blocks. The first `taller_blocks` of those have one row more than `block_rows`.
  u32 token_blocks;
  u32 block_rows;
  u32 taller_blocks;

  // For decoders.
  u32 scales_per_row;    // Runs, where blocks cross the ends of rows.
  u32 group_multiplier;  // A run's group is run * this / 2^31.
  bool scale_per_run;    // The two runs of a box may differ in scale.

  // For products of two 8-bit operands.
  ScaleGrid x_scales;
  ScaleGrid w_scales;
  float scale_factor;
  bool scale_per_box;
  bool slab_has_one_scale;  // And in each box, each 16 rows share theirs.

  [[nodiscard]] KL_PORTABLE float bias_at(int expert, i64 row) const {
    return bias != nullptr ? load_float(bias, bias_dtype, expert * bias_stride + row) : 0.0F;
  }

  [[nodiscard]] KL_PORTABLE float completed(int expert, i64 token, i64 row, float sum) const {
    if (bias != nullptr) sum += bias_at(expert, row);
    return accumulates ? sum + load_float(y, y_dtype, token * y_stride + row) : sum;
  }
};

struct OutlierArguments {
  MatmulArguments product;
  const u32* outliers;
  int x_dtype;
};

struct ListArguments {
  const void* counts;
  TokenTile* list;
  Report* report;
  i64 all_tokens;
  i64 first_token;  // Only these are listed, and numbered from 0.
  i64 tokens;
  i64 capacity;
  int experts;
  int tile_tokens;
  bool wide_counts;
  // These tokens' outputs, which faulty counts make NaN.
  void* y;
  i64 y_stride;
  i64 rows;
  int y_dtype;
};

struct CopyArguments {
  const u8* from;
  u8* to;
  const u32* order;
  Report* report;
  i64 rows;
  i64 row_bytes;
  i64 from_pitch;
  i64 to_pitch;
};
constexpr int kMostReorderedBytes = 60 * 1024;  // Of a row of x.

// The part of the product that one block computes. It may have no tokens.
struct BlockPart {
  i64 first_token;
  i64 first_row;
  int tokens;
  int rows;
  int expert = 0;  // Counted from the first that `w` holds.

  KL_PORTABLE BlockPart(const MatmulArguments& a, u32 token_block, int most_tokens, i64 first_row, int rows)
      : first_token(i64{token_block} * most_tokens),
        first_row(first_row),
        tokens(static_cast<int>(lesser<i64>(a.tokens - first_token, most_tokens))),
        rows(rows) {
    if (a.tile_list == nullptr) return;
    const TokenTile tile = a.tile_list[token_block];
    expert = tile.expert - a.first_expert;
    first_token = tile.first;
    tokens = expert >= 0 && expert < a.experts ? tile.tokens : 0;
  }

  static KL_PORTABLE BlockPart of_block(const MatmulArguments& a, u32 block, int most_tokens) {
    const u32 row_block = a.token_blocks == 1 ? block : block / a.token_blocks;
    const bool taller = row_block < a.taller_blocks;
    const i64 first_row = i64{row_block} * a.block_rows + (taller ? row_block : a.taller_blocks);
    return {a, block - row_block * a.token_blocks, most_tokens, first_row,
            static_cast<int>(lesser<i64>(a.block_rows + (taller ? 1 : 0), a.rows - first_row))};
  }

  [[nodiscard]] KL_PORTABLE i64 first_weight_row(const MatmulArguments& a) const { return expert * a.rows + first_row; }

  // `token` and `row` count from the part's first.
  KL_PORTABLE void finish(const MatmulArguments& a, int token, int row, float sum) const {
    store_float(a.y, a.y_dtype, (first_token + token) * a.y_stride + first_row + row,
                a.completed(expert, first_token + token, first_row + row, sum));
  }
};

}  // namespace kernlet::kernels
