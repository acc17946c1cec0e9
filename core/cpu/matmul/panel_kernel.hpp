// The vector part of matmul by panels. It is included inside an instruction set's region, so everything here must be
// a template over the vector layer, and panels.hpp must have been included before.
#pragma once

#include "core/cpu/matmul/panels.hpp"

namespace kernlet::cpu {

template <class V>
class PanelKernel {
 public:
  static void multiply_rows(const MatmulOperands& op, const TokenBatch& batch, int64_t begin, int64_t end) {
    alignas(64) Panel panel;
    for (int64_t row = begin; row < end; row += kPanelRows) {
      const int rows = static_cast<int>(std::min<int64_t>(kPanelRows, end - row));
      float sums[kBatchTokens][kPanelRows] = {};
      for (int64_t column = 0; column < op.columns; column += kPanelColumns) {
        const int length = static_cast<int>(std::min<int64_t>(kPanelColumns, op.columns - column));
        const int padded = round_up(length, V::kLanes);
        for (int r = 0; r < kPanelRows; ++r) {
          const int filled = r < rows ? length : 0;
          decode(op.decoder, row + r, column, filled, panel[r]);
          for (int k = filled; k < padded; ++k) panel[r][k] = 0;
        }
        int token = 0;
        for (; token + kTokensAtOnce <= batch.count; token += kTokensAtOnce) {
          accumulate<kTokensAtOnce>(panel, batch.values + token * batch.stride + column, batch.stride, padded,
                                    &sums[token]);
        }
        for (; token < batch.count; ++token) {
          accumulate<1>(panel, batch.values + token * batch.stride + column, batch.stride, padded, &sums[token]);
        }
      }
      for (int token = 0; token < batch.count; ++token) {
        for (int r = 0; r < rows; ++r) op.finish(batch.first + token, row + r, sums[token][r]);
      }
    }
  }

 private:
  static constexpr Levels kNf4Levels = Nf4::levels();
  static constexpr Levels kFp4Levels = Fp4::levels();
  using Panel = float[kPanelRows][kPanelColumns];
  static constexpr int kTokensAtOnce = 3;  // 12 sums, 3 inputs and a weight fill 16 registers.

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
  static void accumulate(const Panel& panel, const float* x, int64_t stride, int length, float (*sums)[kPanelRows]) {
    typename V::Floats partial[kTokens][kPanelRows];
    for (int t = 0; t < kTokens; ++t) {
      for (int r = 0; r < kPanelRows; ++r) partial[t][r] = V::zero();
    }
    for (int k = 0; k < length; k += V::kLanes) {
      for (int r = 0; r < kPanelRows; ++r) {
        const typename V::Floats weights = V::load(&panel[r][k]);
        for (int t = 0; t < kTokens; ++t) {
          partial[t][r] = V::multiply_add(V::load(x + t * stride + k), weights, partial[t][r]);
        }
      }
    }
    for (int t = 0; t < kTokens; ++t) {
      for (int r = 0; r < kPanelRows; ++r) sums[t][r] += V::sum(partial[t][r]);
    }
  }
};

}  // namespace kernlet::cpu
