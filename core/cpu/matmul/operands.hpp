// A matmul job, unpacked.
#pragma once

#include "core/cpu/quantize/row_decoder.hpp"

namespace kernlet::cpu {

struct MatmulOperands {
  explicit MatmulOperands(const Job& job)
      : x(job.tensor(0)),
        y(job.tensor(2)),
        bias(job.tensor(3)),
        decoder(job, job.quantized(1)),
        tokens(x.shape[0]),
        rows(y.shape[1]),
        columns(x.shape[1]) {}

  [[nodiscard]] float input(int64_t token, int64_t column) const {
    return load_float(x.data, x.dtype, token * x.strides[0] + column);
  }

  void finish(int64_t token, int64_t row, float sum) const {
    if (bias.dtype != 0) sum += load_float(bias.data, bias.dtype, row);
    store_float(y.data, y.dtype, token * y.strides[0] + row, sum);
  }

  const kl_tensor& x;
  const kl_tensor& y;
  const kl_tensor& bias;
  RowDecoder decoder;
  int64_t tokens;   // M
  int64_t rows;     // N
  int64_t columns;  // K
};

}  // namespace kernlet::cpu
