// The sparse jobs, unpacked for any backend.
#pragma once

#include "core/formats/sparse/piece.hpp"
#include "plugins/families/sparse/operations.hpp"

namespace kernlet::sparse {

class Unpacker {
 public:
  explicit Unpacker(const JobView& job) : job_(job), piece_(job.options<op::OnSparse>()) {}

  [[nodiscard]] Product spmm() const {
    using Op = op::Spmm;
    const Matrices c = dense(Op::kC, piece_.rows.count, piece_.length.count);
    Product p{pattern(),
              values(Op::kValues),
              dense(Op::kB, piece_.columns.count, piece_.length.count),
              output<Op>(c, piece_.rows, piece_.length),
              piece_.batches.count,
              piece_.length.count};
    if (is_two_of_four() && bits_in(p.a.dtype) == 4) {
      p.block_scales = p.c.row_scales.values;
      p.block_scales_stride = p.c.row_scales.batch_stride;
      p.c.row_scales = {};
    }
    return p;
  }

  [[nodiscard]] Product sddmm() const {
    using Op = op::Sddmm;
    return {pattern(),
            dense(Op::kA, piece_.rows.count, piece_.length.count),
            dense(Op::kB, piece_.columns.count, piece_.length.count),
            output<Op>(values(Op::kValues), piece_.entries, {0, piece_.vector_length, piece_.vector_length}),
            piece_.batches.count,
            piece_.length.count};
  }

  [[nodiscard]] Softmax softmax() const {
    using Op = op::SparseSoftmax;
    return {.pattern = pattern(),
            .x = values(Op::kValues),
            .mask = values(Op::kMask),
            .y = values(Op::kY),
            .x_scales = scales(Op::kXScales),
            .factors = scales(Op::kColumnFactors),
            .y_scales = scales(Op::kYScales),
            .scale = static_cast<float>(piece_.scale),
            .batches = piece_.batches.count};
  }

  [[nodiscard]] Attention attention() const {
    using Op = op::SparseAttention;
    const i64 depth = piece_.length.count;
    const i64 value_depth = job_[Op::kV].shape[1] * 8 / bits_in(piece_.elements[Op::kV.index].dtype);
    const auto capped = [](i64 length) { return static_cast<int>(lesser<i64>(length, 1 << 30)); };
    return {pattern(),
            values(Op::kValues),
            dense(Op::kQ, piece_.rows.count, depth),
            dense(Op::kK, piece_.columns.count, depth),
            dense(Op::kV, piece_.columns.count, value_depth),
            dense(Op::kY, piece_.rows.count, value_depth),
            scales(Op::kQScales),
            scales(Op::kKScales),
            scales(Op::kVScales),
            static_cast<float>(piece_.scale),
            capped(depth),
            capped(value_depth)};
  }

 private:
  [[nodiscard]] bool is_two_of_four() const { return piece_.layout == KL_SPARSE_2_OF_4; }

  [[nodiscard]] Pattern pattern() const {
    const auto extent = [](const kl_extent& given) { return Extent{given.first, given.count, given.whole}; };
    const kl_tensor& offsets = job_[op::OnSparse::kOffsets];
    const kl_tensor& indices = job_[op::OnSparse::kIndices];
    return {offsets.data,
            indices.data,
            extent(piece_.rows),
            extent(piece_.columns),
            extent(piece_.entries),
            __builtin_ctz(piece_.vector_length),
            bits_in(offsets.dtype) == 64,
            bits_in(indices.dtype) == 64,
            is_two_of_four()};
  }

  // A row of bytes for each matrix.
  [[nodiscard]] Matrices values(const TensorSlot& slot) const {
    const kl_tensor& bytes = job_[slot];
    const int32_t dtype = piece_.elements[slot.index].dtype;
    const i64 line = is_two_of_four() ? two_of_four::slots_for(piece_.columns.whole) : piece_.vector_length;
    return {static_cast<u8*>(bytes.data), bytes_for(dtype, line), bytes.shape[0] > 1 ? bytes.strides[0] : 0, dtype,
            false};
  }

  // A row of bytes for each line.
  [[nodiscard]] Matrices dense(const TensorSlot& slot, i64 rows, i64 columns) const {
    const kl_tensor& bytes = job_[slot];
    const auto [dtype, by_columns] = piece_.elements[slot.index];
    const i64 lines = by_columns ? columns : rows;
    return {static_cast<u8*>(bytes.data), bytes.strides[0], bytes.shape[0] > lines ? lines * bytes.strides[0] : 0,
            dtype, by_columns};
  }

  [[nodiscard]] Scales scales(const TensorSlot& slot) const {
    const kl_tensor& bytes = job_[slot];
    return {job_.data<float>(slot), bytes.shape[0] > 1 ? bytes.strides[0] / i64{sizeof(float)} : 0};
  }

  // The caller's output has `lines` of `along` values in each matrix.
  template <class Op>
  [[nodiscard]] Output output(const Matrices& to, const kl_extent& lines, const kl_extent& along) const {
    const i64 batch_positions = lines.whole * along.whole;
    return {.to = to,
            .row_scales = scales(Op::kAScales),
            .column_scales = scales(Op::kBScales),
            .scale = piece_.scale,
            .first_position = piece_.batches.first * batch_positions + lines.first * along.whole + along.first,
            .line_positions = along.whole,
            .batch_positions = batch_positions};
  }

  const JobView& job_;
  const op::OnSparse::Options& piece_;
};

}  // namespace kernlet::sparse
