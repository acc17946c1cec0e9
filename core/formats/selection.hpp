// Rows that are chosen by data: by the indices of a gather, or by the counts of experts.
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
  const void* indices;  // Rows of the whole tensor.
  bool wide;            // The indices are 64-bit.
  i64 whole_rows;

  // The source of an output row, counted in the piece, which has `rows`.
  [[nodiscard]] KL_PORTABLE i64 source(i64 output_row, i64 rows) const {
    if (indices == nullptr) return first + output_row;
    const i64 index = load_index(indices, wide, output_row);
    if (index < 0 || index >= whole_rows) return kOutOfRange;
    return index >= first && index - first < rows ? index - first : kElsewhere;
  }
};

// A router's choice for a token is an expert's index, or kNoExpert. Sorting the choices by expert gives each a place.
// One without an expert has the place kNoExpert, and one that is out of range kBadExpert.
constexpr int kNoExpert = -1;
constexpr int kBadExpert = -2;

KL_PORTABLE int expert_at(const void* indices, bool wide, i64 at, i64 experts) {
  const i64 index = load_index(indices, wide, at);
  return index < kNoExpert || index >= experts ? kBadExpert : static_cast<int>(index);
}

struct ExpertCounts {
  const void* counts;
  bool wide;  // The counts are 64-bit.
  i64 experts;

  [[nodiscard]] KL_PORTABLE i64 of(i64 expert) const { return load_index(counts, wide, expert); }

  // The first expert whose count is impossible, or else the last if the counts do not add up, or else -1.
  [[nodiscard]] KL_PORTABLE i64 first_fault(i64 tokens, bool may_fall_short) const {
    i64 left = tokens;
    for (i64 expert = 0; expert < experts; ++expert) {
      if (of(expert) < 0 || of(expert) > tokens) return expert;
      if (left >= 0) left -= of(expert);
    }
    return left < 0 || (left > 0 && !may_fall_short) ? experts - 1 : -1;
  }
};

}  // namespace kernlet
