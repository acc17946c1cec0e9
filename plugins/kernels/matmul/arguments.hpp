// What the host passes to the matmul kernels.
#pragma once

#include "core/formats/floats.hpp"
#include "core/formats/weights.hpp"
#include "plugins/kernels/tile.hpp"

namespace kernlet::kernels {

// Stands for a format where the weights are plain values of x's type, as the codes of a packed matrix.
struct Dense {};

// Offsets inside a block's rows are 32-bit.
constexpr i64 kMostTensorCoreColumns = i64{1} << 22;

struct MatmulArguments {
  const void* x;
  Weights w;
  void* y;
  const void* bias;  // Null if there is none.
  i64 tokens;        // M
  i64 rows;          // N
  i64 columns;       // K
  i64 x_stride;
  i64 y_stride;
  int y_dtype;
  int bias_dtype;
  // Block b takes tokens by b % token_blocks, so that blocks that share weights run together, and rows by
  // b / token_blocks. The first `taller_blocks` of those have one row more than `block_rows`.
  u32 token_blocks;
  u32 block_rows;
  u32 taller_blocks;

  KL_PORTABLE void finish(i64 token, i64 row, float sum) const {
    if (bias != nullptr) sum += load_float(bias, bias_dtype, row);
    store_float(y, y_dtype, token * y_stride + row, sum);
  }
};

// The part of the product that one block computes.
struct BlockPart {
  i64 first_token;
  i64 first_row;
  int tokens;
  int rows;

  KL_PORTABLE BlockPart(const MatmulArguments& a, u32 block, int most_tokens) {
    const u32 row_block = a.token_blocks == 1 ? block : block / a.token_blocks;
    const bool taller = row_block < a.taller_blocks;
    first_token = static_cast<i64>(block - row_block * a.token_blocks) * most_tokens;
    first_row = static_cast<i64>(row_block) * a.block_rows + (taller ? row_block : a.taller_blocks);
    tokens = a.tokens - first_token < most_tokens ? static_cast<int>(a.tokens - first_token) : most_tokens;
    rows = static_cast<int>(a.block_rows) + (taller ? 1 : 0);
  }
};

}  // namespace kernlet::kernels
