// A job of a sparse operation, unpacked for any backend. docs/plugins.md lists the operands.
#pragma once

#include "core/formats/sparse/pattern.hpp"

namespace kernlet::sparse {

// Where sums go. They get the scale, and those of their row and column.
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

  // Each then starts at a multiple of 16 bytes.
  [[nodiscard]] KL_PORTABLE bool has_aligned_rows() const {
    return !to.by_columns && (reinterpret_cast<u64>(to.data) | to.pitch) % 16 == 0;
  }

  // Every backend rounds these in this order.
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
  i64 length;  // The axis that the sparse matrix lacks: N of SpMM, or K of SDDMM.

  // A value of SDDMM. The rows that fill the last band get zeros.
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

  // Another makes its row NaN.
  static KL_PORTABLE bool accepts_factor(float factor) { return bits_of(factor + 0.0F) < kInfinityBits; }
};

struct Attention {
  Pattern pattern;
  Matrices mask;
  Matrices q;
  Matrices k;
  Matrices v;
  Matrices y;
  // For the rows of int8. Those of v are for its largest code.
  Scales q_scales;
  Scales k_scales;
  Scales v_scales;
  float scale;
  int depth;
  int value_depth;
};

// A thin reader of a kl_job, which this folder cannot name.
template <class Job>
class Unpacker {
 public:
  explicit Unpacker(const Job& job) : job_(job) {}

  [[nodiscard]] Product spmm() const {
    const auto& piece = job_.sparse_piece();
    Product product{pattern(),
                    values(2, 0),
                    dense(4, 1, piece.columns.count, piece.length.count),
                    output(dense(6, 2, piece.rows.count, piece.length.count)),
                    piece.batches.count,
                    piece.length.count};
    number(product.c, piece.rows, piece.length);
    return product;
  }

  [[nodiscard]] Product sddmm() const {
    const auto& piece = job_.sparse_piece();
    Product product{pattern(),
                    dense(6, 2, piece.rows.count, piece.length.count),
                    dense(4, 1, piece.columns.count, piece.length.count),
                    output(values(2, 0)),
                    piece.batches.count,
                    piece.length.count};
    number(product.c, piece.entries, {0, piece.vector_length, piece.vector_length});
    return product;
  }

  [[nodiscard]] Softmax softmax() const {
    const auto& piece = job_.sparse_piece();
    return {pattern(),          values(2, 0), values(4, 1), values(6, 2),
            scales(3),          scales(5),    scales(7),    static_cast<float>(piece.scale),
            piece.batches.count};
  }

  [[nodiscard]] Attention attention() const {
    const auto& piece = job_.sparse_piece();
    const i64 depth = piece.length.count;
    const i64 value_depth = job_.tensor(5).shape[1] * 8 / bits_in(piece.dtypes[1]);
    const auto capped = [](i64 length) { return static_cast<int>(lesser<i64>(length, 1 << 30)); };
    return {pattern(),
            values(2, 0),
            dense(3, 1, piece.rows.count, depth),
            dense(4, 1, piece.columns.count, depth),
            dense(5, 1, piece.columns.count, value_depth),
            dense(6, 2, piece.rows.count, value_depth),
            scales(7),
            scales(8),
            scales(9),
            static_cast<float>(piece.scale),
            capped(depth),
            capped(value_depth)};
  }

 private:
  [[nodiscard]] Pattern pattern() const {
    const auto& piece = job_.sparse_piece();
    const auto extent = [](const auto& given) { return Extent{given.first, given.count, given.whole}; };
    return {job_.tensor(0).data,
            job_.tensor(1).data,
            extent(piece.rows),
            extent(piece.columns),
            extent(piece.entries),
            __builtin_ctz(piece.vector_length),
            bits_in(job_.tensor(0).dtype) == 64,
            bits_in(job_.tensor(1).dtype) == 64,
            piece.layout == 1};
  }

  // A row of bytes for each matrix.
  [[nodiscard]] Matrices values(int operand, int type) const {
    const auto& piece = job_.sparse_piece();
    const auto& bytes = job_.tensor(operand);
    const i64 line = piece.layout == 1 ? two_of_four::slots_for(piece.columns.whole) : piece.vector_length;
    return {static_cast<u8*>(bytes.data), bytes_for(piece.dtypes[type], line),
            bytes.shape[0] > 1 ? bytes.strides[0] : 0, piece.dtypes[type], false};
  }

  // A row of bytes for each line.
  [[nodiscard]] Matrices dense(int operand, int type, i64 rows, i64 columns) const {
    const auto& piece = job_.sparse_piece();
    const auto& bytes = job_.tensor(operand);
    const bool by_columns = (piece.flags >> (type - 1) & 1) != 0;
    const i64 lines = by_columns ? columns : rows;
    return {static_cast<u8*>(bytes.data), bytes.strides[0], bytes.shape[0] > lines ? lines * bytes.strides[0] : 0,
            piece.dtypes[type], by_columns};
  }

  // These are bytes too.
  [[nodiscard]] Scales scales(int operand) const {
    const auto& floats = job_.tensor(operand);
    return {floats.dtype != 0 ? static_cast<float*>(floats.data) : nullptr,
            floats.shape[0] > 1 ? floats.strides[0] / 4 : 0};
  }

  [[nodiscard]] Output output(const Matrices& to) const {
    return {to, scales(3), scales(5), job_.sparse_piece().scale, 0, 0, 0};
  }

  template <class Axis>
  void number(Output& c, const Axis& lines, const Axis& along) const {
    c.line_positions = along.whole;
    c.batch_positions = lines.whole * along.whole;
    c.first_position = job_.sparse_piece().batches.first * c.batch_positions + lines.first * along.whole + along.first;
  }

  const Job& job_;
};

}  // namespace kernlet::sparse
