// What the host passes to the quantization kernels.
#pragma once

#include "core/formats/format.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/quantize/kernels/tile.hpp"

namespace kernlet::kernels {

constexpr int kStartingTokens = 16;  // The most that find_outliers takes when it starts the words.

struct QuantizeArguments {
  const void* x;
  Weights q;  // With plain scales.
  const float* given;
  Report* report;
  i64 origin;
  i64 x_stride;
  u32* outliers;  // For matmul's input, or null.
  bool starts_outliers;
  bool is_input;  // Of a product.
  float threshold;
  int x_dtype;
  // A team of 2^team_shift threads takes a block of q: block_runs runs, of which row_runs lie in each row.
  int team_shift;
  int block_runs;
  int row_runs;
  i64 blocks;
};

// Also for set_table, whose x is the table given or null.
struct ReduceArguments {
  const void* x;
  void* result;
  Report* report;
  i64 count;
  int x_dtype;
};

struct DequantizeArguments {
  Weights q;
  RowSelection rows;
  void* y;
  Report* report;
  i64 origin;        // Of the indices.
  i64 first_column;  // A multiple of kRunLength.
  i64 columns;
  i64 y_stride;
  int y_dtype;
  int rows_per_block;  // For dequantize_reordered.
  bool is_panel;       // A product will sum these values, so their rounding errors had better cancel.
};

// The shared memory of dequantize_reordered: a run of 16-bit values for each thread.
template <QuantizeTile kTile>
constexpr int kReorderedBytes = kTile.threads() * kRunLength * 2;

struct ScaleArguments {
  const float* scales;
  i64 count;
  u64* sums;
  Weights q;  // For nest_scales only.
};

}  // namespace kernlet::kernels
