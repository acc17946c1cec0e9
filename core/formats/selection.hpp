// Which row of a quantized tensor each row of a decoder's output is.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

KL_PORTABLE i64 load_index(const void* indices, bool wide, i64 at) {
  return wide ? static_cast<const i64*>(indices)[at] : static_cast<const int*>(indices)[at];
}

struct RowSelection {
  static constexpr i64 kElsewhere = -1;  // Another piece of the tensor holds it.
  static constexpr i64 kOutOfRange = -2;

  i64 count;
  i64 first;            // Without indices, the rows from this one on. With them, where the piece starts in the tensor.
  const void* indices;  // Into the whole tensor.
  bool wide;            // They are 64-bit.
  i64 whole_rows;

  // Counted in the piece, which has `rows`.
  [[nodiscard]] KL_PORTABLE i64 source(i64 output_row, i64 rows) const {
    if (indices == nullptr) return first + output_row;
    const i64 index = load_index(indices, wide, output_row);
    if (index < 0 || index >= whole_rows) return kOutOfRange;
    return index >= first && index - first < rows ? index - first : kElsewhere;
  }
};

}  // namespace kernlet
