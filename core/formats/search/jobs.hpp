// What a backend gives the search, and the faults that it gets back.
#pragma once

#include "core/formats/search/scheme.hpp"

namespace kernlet::search {

// The C API's KL_CAUSE_ values.
enum class Fault : u8 { kNotFinite = 1, kTooLarge = 2, kBadIndex = 4, kBadImportance = 15 };

struct BlocksJob {
  Scheme scheme;
  Starts starts;
  Weights q;
  const void* x;
  int x_dtype;
  i64 origin;            // Where this piece starts in the caller's tensor.
  const float* largest;  // For NVFP4, the largest magnitude under this piece's global scale.
  // Null, or a row for each `matrix_values` of the caller's tensor, whose own rows have `columns`.
  const float* importance;
  i64 columns;
  i64 matrix_values;

  // Only the blocks of a grouped format end where a row does.
  [[nodiscard]] KL_PORTABLE i64 blocks() const {
    return scheme.layout == Layout::kGrouped ? q.rows * q.blocks_per_row : q.flat_blocks();
  }
};

// As kl_round_columns has them. The matrices are packed.
struct ColumnsJob {
  Scheme scheme;
  Weights q;
  const float* x;
  const int* columns;
  const float* feedback;
  float* y;  // Until a column's turn, what has been fed to it.
  int count;
  i64 first_row;  // For reports.
};

}  // namespace kernlet::search
