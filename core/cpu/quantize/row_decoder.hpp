// Decodes slices of a matrix's rows to f32, whatever its format.
#pragma once

#include "core/cpu/variants/variant.hpp"

namespace kernlet::cpu {

class RowDecoder {
 public:
  // Reports a column order that is out of range. Such a column decodes to NaN.
  RowDecoder(const Job& job, const kl_quantized& q);

  [[nodiscard]] const Weights& weights() const { return w_; }
  [[nodiscard]] const float* table() const { return table_; }

  // `column` is a multiple of kRunLength, and `out` has room for whole runs.
  void decode(i64 row, i64 column, i64 count, float* out) const;

 private:
  Weights w_;
  const Variant* variant_;
  int dense_dtype_ = 0;
  UnpackRuns unpack_ = nullptr;
  float table_[256] = {};
  void (*reference_)(const Weights& w, const float* table, i64 row, i64 column, i64 count, float* out) = nullptr;
};

}  // namespace kernlet::cpu
