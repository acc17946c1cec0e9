// The vector part of matmul by panels. It is included inside an instruction set's region, so everything here must be
// a template over the vector layer, and panels.hpp must have been included before.
#pragma once

#include "core/cpu/matmul/panels.hpp"

namespace kernlet::cpu {

template <class V>
class PanelKernel {
 public:
  static void multiply_rows(const MatmulOperands& op, const TokenBatch& batch, int64_t begin, int64_t end) {
    // A transposed panel's rows are the columns of the weights, which are decoded a run at a time.
    const int height = op.transposed ? kRunLength : kRowsAtOnce;
    const int width = kPanelValues / height;
    alignas(64) float panel[kPanelValues];
    for (int64_t row = begin; row < end; row += height) {
      const int rows = static_cast<int>(std::min<int64_t>(height, end - row));
      Sums sums[kRunLength / kRowsAtOnce];
      for (int r = 0; r < rows; r += kRowsAtOnce)
        std::memset(sums[r / kRowsAtOnce], 0, batch.count * sizeof(sums[0][0]));
      for (int64_t column = 0; column < op.columns; column += width) {
        const int length = static_cast<int>(std::min<int64_t>(width, op.columns - column));
        const int padded = round_up(length, V::kLanes);
        fill(op, {panel, width}, row, rows, column, length);
        for (int64_t r = 0; r < height; ++r)
          std::fill(panel + r * width + (r < rows ? length : 0), panel + r * width + padded, 0.0F);
        for (int64_t r = 0; r < rows; r += kRowsAtOnce)
          multiply_batch({panel + r * width, width}, batch, column, padded, sums[r / kRowsAtOnce]);
      }
      for (int token = 0; token < batch.count; ++token) {
        for (int r = 0; r < rows; ++r)
          op.finish(batch.first + token, row + r, static_cast<float>(sums[r / kRowsAtOnce][token][r % kRowsAtOnce]));
      }
    }
  }

 private:
  static constexpr Levels kNf4Levels = Nf4::levels();
  static constexpr Levels kFp4Levels = Fp4::levels();
  static constexpr int kTokensAtOnce = 3;  // 12 sums, 3 inputs and a weight fill 16 registers.
  using Sums = double[kBatchTokens][kRowsAtOnce];

  struct Panel {
    float* values;
    int64_t width;
  };

  static void fill(const MatmulOperands& op, const Panel& panel, int64_t row, int rows, int64_t column, int length) {
    for (int stored = 0; stored < (op.transposed ? length : rows); ++stored) {
      if (op.transposed) {
        RunValues run;
        decode(op.w, op.first_weight_row() + column + stored, row, rows, run);
        for (int r = 0; r < rows; ++r) panel.values[r * panel.width + stored] = run[r];
      } else {
        decode(op.w, op.first_weight_row() + row + stored, column, length, panel.values + stored * panel.width);
      }
    }
  }

  static void multiply_batch(const Panel& panel, const TokenBatch& batch, int64_t column, int length, Sums& sums) {
    int token = 0;
    for (; token + kTokensAtOnce <= batch.count; token += kTokensAtOnce)
      accumulate<kTokensAtOnce>(panel, batch.values + token * batch.stride + column, batch.stride, length,
                                &sums[token]);
    for (; token < batch.count; ++token)
      accumulate<1>(panel, batch.values + token * batch.stride + column, batch.stride, length, &sums[token]);
  }

  static void decode(const RowDecoder& decoder, int64_t row, int64_t column, int length, float* out) {
    const Weights& w = decoder.weights();
    if (w.format == Nf4::kId || w.format == Fp4::kId) {
      decode_table4(w, w.format == Nf4::kId ? kNf4Levels : kFp4Levels, w.index_of(row, column), length, out);
    } else {
      decoder.decode(row, column, length, out);
    }
  }

  // A row may start anywhere in a block, and in the middle of a byte.
  static void decode_table4(const Weights& w, const Levels& levels, int64_t first, int length, float* out) {
    const u8* codes = w.part<u8>(kCodes);
    for (int64_t at = first, end = first + length; at < end;) {
      const int64_t stop = std::min<int64_t>(end, (at | (w.block_columns - 1)) + 1);
      const float scale = Table4::scale_at(w, at);
      const typename V::Table table = V::scaled_table(levels, scale);
      if (at % 2 != 0) *out++ = levels.of[Table4::code_at(w, at++)] * scale;
      for (; at + V::kLanes <= stop; at += V::kLanes, out += V::kLanes) {
        V::store(out, V::look_up_nibbles(table, codes + (at >> 1)));
      }
      for (; at < stop; ++at) *out++ = levels.of[Table4::code_at(w, at)] * scale;
    }
  }

  template <int kTokens>
  static void accumulate(const Panel& panel, const float* x, int64_t stride, int length, double (*sums)[kRowsAtOnce]) {
    typename V::Floats partial[kTokens][kRowsAtOnce];
    for (int t = 0; t < kTokens; ++t) {
      for (int r = 0; r < kRowsAtOnce; ++r) partial[t][r] = V::zero();
    }
    for (int k = 0; k < length; k += V::kLanes) {
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const typename V::Floats weights = V::load(panel.values + r * panel.width + k);
        for (int t = 0; t < kTokens; ++t) {
          partial[t][r] = V::multiply_add(V::load(x + t * stride + k), weights, partial[t][r]);
        }
      }
    }
    for (int t = 0; t < kTokens; ++t) {
      for (int r = 0; r < kRowsAtOnce; ++r) sums[t][r] += V::sum(partial[t][r]);
    }
  }
};

}  // namespace kernlet::cpu
