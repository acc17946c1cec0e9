// Decodes stretches of a matrix's rows to f32, whatever its format.
#pragma once

#include "core/cpu/kernels.hpp"
#include "core/formats/format.hpp"

namespace kernlet::cpu {

class RowDecoder {
 public:
  // Reports a column order that is out of range. Such a column decodes to NaN.
  RowDecoder(const Job& job, const kl_quantized& q);

  [[nodiscard]] const Weights& weights() const { return w_; }

  // `column` is a multiple of kRunLength, and `out` has room for whole runs.
  void decode(i64 row, i64 column, i64 count, float* out) const { decode_(w_, table_, row, column, count, out); }

 private:
  Weights w_;
  float table_[256] = {};
  void (*decode_)(const Weights& w, const float* table, i64 row, i64 column, i64 count, float* out) = nullptr;
};

}  // namespace kernlet::cpu
