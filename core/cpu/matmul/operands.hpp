// A matmul job, unpacked.
#pragma once

#include "core/cpu/quantize/row_decoder.hpp"
#include "core/formats/poison.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/matmul/operations.hpp"

namespace kernlet::cpu {

// A run of x in 8 bits, as docs/matmul.md defines it.
struct RoundedRun {
  signed char codes[kRunLength];
  float scale;

  static RoundedRun of(const float* values);
};

// The product of one expert, or the whole if there are none. Tokens and rows count from its first.
struct MatmulOperands {
  explicit MatmulOperands(const Job& job)
      : x(job, job[op::Matmul::kX]),
        w(job, job[op::Matmul::kW]),
        y(job[op::Matmul::kY]),
        bias(job[op::Matmul::kBias]),
        transposed(job.options<op::Matmul>().transposes),
        accumulates(job.options<op::Matmul>().accumulates),
        rounds_input(job.options<op::Matmul>().rounds_x),
        tokens(y.shape[0]),
        rows(y.shape[1]),
        columns(x.weights().columns) {}

  // Visits the experts that have tokens, unless the counts are faulty. y is then NaN.
  template <class Visitor>
  void for_each_expert(const Job& job, const Visitor& visit) {
    const kl_tensor& given = job[op::Matmul::kExpertRows];
    if (given.dtype == 0) {
      visit();
      return;
    }
    const ExpertCounts counts{given.data, given.dtype == KL_I64, given.shape[0]};
    const bool may_fall_short = job.options<op::Matmul>().counts_may_fall_short;
    if (const i64 faulty = counts.first_fault(job.axis(op::Matmul::kTokens).whole, may_fall_short); faulty >= 0) {
      job.report(KL_CAUSE_BAD_COUNTS, faulty);
      for (i64 token = 0; token < y.shape[0]; ++token) {
        for (i64 row = 0; row < rows; ++row) store_poison(y.data, y.dtype, token * y.strides[0] + row);
      }
      return;
    }
    for (i64 end = -job.axis(op::Matmul::kTokens).first; expert < counts.experts; ++expert, first_token += tokens) {
      end += counts.of(expert);
      tokens = lesser<i64>(greater<i64>(end, 0), y.shape[0]) - first_token;
      if (tokens > 0) visit();
    }
  }

  // The expert's first row in `w`, as that is stored.
  [[nodiscard]] int64_t first_weight_row() const { return expert * (transposed ? columns : rows); }

  void load_input(int64_t token, int64_t column, int64_t count, float* out) const {
    x.decode(first_token + token, column, count, out);
    for (float* run = out; rounds_input && run < out + count; run += kRunLength) {
      const RoundedRun rounded = RoundedRun::of(run);
      for (int i = 0; i < kRunLength; ++i) run[i] = rounded.scale * static_cast<float>(rounded.codes[i]);
    }
  }

  // The epilogue for neighbouring rows, in a variant's vector code. It overwrites `sums`.
  void epilogue_of_rows(const Variant& variant, int64_t token, int64_t row, float* sums, int count) const;

  // Adds the bias, and y if the product accumulates, and stores one output.
  void epilogue(int64_t token, int64_t row, float sum) const {
    const int64_t at = (first_token + token) * y.strides[0] + row;
    if (bias.dtype != 0) sum += load_float(bias.data, bias.dtype, expert * bias.strides[0] + row);
    store_float(y.data, y.dtype, at, accumulates ? sum + load_float(y.data, y.dtype, at) : sum);
  }

  RowDecoder x;
  RowDecoder w;
  const kl_tensor& y;
  const kl_tensor& bias;
  bool transposed;
  bool accumulates;
  bool rounds_input;  // x is quantized to 8 bits, and the columns are whole runs.
  int64_t expert = 0;
  int64_t first_token = 0;
  int64_t tokens;
  int64_t rows;     // The outputs of a token.
  int64_t columns;  // The terms of each output.
};

void matmul_reference(const Job& job);

}  // namespace kernlet::cpu
