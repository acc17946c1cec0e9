// A piece of a sparse operation, as every backend takes it.
#pragma once

#include "core/formats/sparse/pattern.hpp"

namespace kernlet::sparse {

// Where results go. Each is multiplied by the scale, and by those of its row and column.
struct Output {
  Matrices to;
  Scales row_scales;
  Scales column_scales;
  double scale;
  // For reports, the row-major index of an element in the caller's tensor.
  i64 first_position;
  i64 line_positions;
  i64 batch_positions;

  [[nodiscard]] KL_PORTABLE bool is_scaled() const {
    return row_scales.values != nullptr || column_scales.values != nullptr || scale != 1;
  }

  // Whether each row starts at a multiple of 16 bytes.
  [[nodiscard]] KL_PORTABLE bool has_aligned_rows() const {
    return !to.by_columns && (reinterpret_cast<u64>(to.data) | to.pitch) % 16 == 0;
  }

  // Every backend multiplies the factors in this order.
  [[nodiscard]] KL_PORTABLE float row_factor(i64 batch, i64 row) const {
    return static_cast<float>(scale) * row_scales.at(batch, row);
  }
  [[nodiscard]] KL_PORTABLE float factor_at(i64 batch, i64 row, i64 column) const {
    return row_factor(batch, row) * column_scales.at(batch, column);
  }

  // `at` is the sum's place in `to`, which for SDDMM is not its row and column.
  KL_PORTABLE void note_overflow(i64 batch, const i64 (&at)[2], Fault& fault) const {
    fault.note(kOverflow, first_position + batch * batch_positions + at[0] * line_positions + at[1]);
  }

  template <class Sum>
  KL_PORTABLE void write(i64 batch, i64 row, i64 column, const i64 (&at)[2], Sum sum, Fault& fault) const {
    double factor = 0;
    if constexpr (!kIsExact<Sum> && sizeof(Sum) == 8) {
      factor = scale * row_scales.at(batch, row) * column_scales.at(batch, column);
    } else {
      factor = factor_at(batch, row, column);
    }
    const i64 line = to.by_columns ? at[1] : at[0];
    if (!store_sum(to.line(batch, line), to.dtype, to.by_columns ? at[0] : at[1], sum, factor))
      note_overflow(batch, at, fault);
  }
};

struct Product {
  Pattern pattern;
  Matrices a;  // The values of SpMM, or the dense left operand of SDDMM.
  Matrices b;
  Output c;
  i64 batches;
  i64 length;                           // The axis that the sparse matrix lacks: N of SpMM, or K of SDDMM.
  const float* block_scales = nullptr;  // For 2:4 with 4-bit values: two_of_four::scales_for in each row.
  i64 block_scales_stride = 0;          // Between the matrices of a batch.

  // The factor of one of SpMM's values.
  [[nodiscard]] KL_PORTABLE float block_scale(i64 batch, i64 row, i64 slot) const {
    if (block_scales == nullptr) return 1;
    return block_scales[batch * block_scales_stride + row * two_of_four::scales_for(pattern.columns.whole) +
                        slot / two_of_four::kScaledSlots];
  }

  // One of SpMM's values, with that factor.
  template <class Sum>
  [[nodiscard]] KL_PORTABLE Sum value_of(i64 batch, i64 band, i64 entry, int row_in_band) const {
    const Sum value = a.at<Sum>(batch, pattern.value_line(band, entry), pattern.value_place(entry, row_in_band));
    return block_scales == nullptr ? value : value * static_cast<Sum>(block_scale(batch, band, entry));
  }

  // Writes one value of SDDMM. The rows that pad the last band get zeros.
  template <class Sum>
  KL_PORTABLE void write_sampled(i64 batch, i64 row, i64 column, i64 entry, Sum sum, Fault& fault) const {
    const i64 inside = row & (pattern.vector_length() - 1);
    if (row < pattern.rows.count) {
      c.write(batch, row, column, {entry, inside}, sum, fault);
    } else {
      store_sum(c.to.line(batch, entry), c.to.dtype, inside, Sum{}, 1);
    }
  }
};

struct Softmax {
  static constexpr float kLeastPeak = 0x1p-100F;  // With scales, a row whose results are all smaller gives zeros.

  Pattern pattern;
  Matrices x;
  Matrices mask;
  Matrices y;
  Scales x_scales;
  Scales factors;
  Scales y_scales;
  float scale;
  i64 batches;

  // The code of a row's largest value.
  [[nodiscard]] KL_PORTABLE float top() const {
    return is_integer(y.dtype) ? static_cast<float>((1 << bits_in(y.dtype)) - 1) : 1.0F;
  }

  // A factor must be finite and not negative. Any other makes its row NaN.
  static KL_PORTABLE bool accepts_factor(float factor) { return bits_of(factor + 0.0F) < kInfinityBits; }
};

struct Attention {
  Pattern pattern;
  Matrices mask;
  Matrices q;
  Matrices k;
  Matrices v;
  Matrices y;
  // The rows' scales for int8. Those of v are the value of its largest code.
  Scales q_scales;
  Scales k_scales;
  Scales v_scales;
  float scale;
  int depth;
  int value_depth;
};

}  // namespace kernlet::sparse
