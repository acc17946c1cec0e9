// What the host passes to the quantization kernels.
#pragma once

#include "core/formats/format.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/quantize/kernels/tile.hpp"

namespace kernlet::kernels {

constexpr int kFirstLaunchTokens = 16;  // The tokens of find_outliers' first launch, which initializes the masks.

struct QuantizeArguments {
  const void* x;
  Weights q;           // The output. Its scales are f32 here, even if they will be nested.
  const float* given;  // map8's table, or the largest magnitude of a tensor with one scale.
  Report* report;
  i64 origin;  // The position of this piece's first value, for reports.
  i64 x_stride;
  u32* outliers;             // A bit for each column of outliers in matmul's input, or null.
  bool overwrites_outliers;  // find_outliers overwrites the masks, instead of adding to them.
  bool is_input;             // x is matmul's input, where NaN and infinity are no faults.
  float threshold;
  int x_dtype;
  // A team of 2^team_shift threads takes a block of q: block_runs runs, of which row_runs lie in each row.
  int team_shift;
  int block_runs;
  int row_runs;
  i64 blocks;
};

// For find_largest, and for set_table, whose x is the caller's table or null.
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
  i64 origin;        // The position of this piece's first index, for reports.
  i64 first_column;  // A multiple of kRunLength.
  i64 columns;
  i64 y_stride;
  int y_dtype;
  int rows_per_block;  // For dequantize_reordered.
  bool is_panel;       // A matmul will sum these values, so their rounding errors should cancel.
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
