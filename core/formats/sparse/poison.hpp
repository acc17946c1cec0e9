// Poisons what a band's faulty offsets or indices have spoiled. Kernels call these after they have written the band,
// and only if they have seen some fault. Threads share the work by taking every `step`-th column or entry.
#pragma once

#include "core/formats/sparse/piece.hpp"

namespace kernlet::sparse {

KL_PORTABLE bool is_faulty(const Pattern& pattern, i64 band) {
  Fault fault;
  const Span span = pattern.entries_of(band, fault);
  KL_NO_UNROLL
  for (i64 entry = span.begin; entry < span.end; ++entry) static_cast<void>(pattern.column_of(band, entry, fault));
  return fault.exists();
}

KL_PORTABLE void poison_row(const Matrices& to, i64 batch, i64 row, Span columns, i64 step = 1) {
  KL_NO_UNROLL
  for (i64 column = columns.begin; column < columns.end; column += step)
    store_poison(to.line(batch, to.by_columns ? column : row), to.dtype, to.by_columns ? row : column);
}

// Poisons a faulty band's rows of a dense output.
KL_PORTABLE void poison_rows(const Pattern& pattern, i64 band, const Matrices& to, i64 batch, Span columns,
                             i64 step = 1) {
  const int rows = is_faulty(pattern, band) ? pattern.rows_in(band) : 0;
  KL_NO_UNROLL
  for (int row = 0; row < rows; ++row) poison_row(to, batch, (band << pattern.vector_shift) + row, columns, step);
}

// Poisons each entry of a sparse output whose index is faulty, or with `whole_band` all of the band's. Faulty
// offsets spoil the entries between them, so that none is left unwritten.
KL_PORTABLE void poison_entries(const Pattern& pattern, i64 band, const Matrices& to, i64 batch, bool whole_band,
                                i64 first = 0, i64 step = 1) {
  Fault fault;
  Span span = pattern.vectors_of(band, fault);
  if (fault.exists()) {
    const auto offset = [&](i64 at) {
      const i64 given = load_index(pattern.offsets, pattern.wide_offsets, at);
      return lesser(greater(given, pattern.entries.first) - pattern.entries.first, pattern.entries.count);
    };
    const i64 row = pattern.rows.first + (band << pattern.vector_shift);
    span = {row == 0 ? 0 : offset(band),
            row + pattern.vector_length() >= pattern.rows.whole ? pattern.entries.count : offset(band + 1)};
    whole_band = true;
  }
  KL_NO_UNROLL
  for (i64 entry = span.begin + first; entry < span.end; entry += step) {
    if (whole_band || pattern.column_of(band, entry, fault) == Pattern::kFaulty)
      poison_row(to, batch, entry, {0, pattern.vector_length()});
  }
}

KL_PORTABLE void poison_softmax(const Softmax& s, i64 band, i64 batch, i64 first = 0, i64 step = 1) {
  if (!is_faulty(s.pattern, band)) return;
  poison_entries(s.pattern, band, s.y, batch, true, first, step);
  KL_NO_UNROLL
  for (i64 row = first; row < s.pattern.rows_in(band) && s.y_scales.values != nullptr; row += step)
    store_poison(s.y_scales.values + batch * s.y_scales.batch_stride, F32::kDtype,
                 (band << s.pattern.vector_shift) + row);
}

}  // namespace kernlet::sparse
