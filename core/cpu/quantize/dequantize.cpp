// Dequantizing, and gathering rows.
#include <algorithm>

#include "core/cpu/quantize/row_decoder.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet::cpu {
namespace {

constexpr i64 kColumnsAtOnce = 1024;  // Values of a row that are decoded at once.
constexpr i64 kSlicesPerTask = 64;

void dequantize_by_rows(const Job& job) {
  using Op = op::Dequantize;
  const RowDecoder decoder(job, job[Op::kQ]);
  const Weights& w = decoder.weights();
  const kl_tensor& y = job[Op::kY];
  const kl_tensor& indices = job[Op::kIndices];
  const RowSelection rows{y.shape[0] / w.columns, job.axis(Op::kTableRows).first, indices.data, indices.dtype == KL_I64,
                          job.axis(Op::kTableRows).whole};
  const i64 slices = divide_up(w.columns, kColumnsAtOnce);

  parallel_for(job.threads, rows.count * slices, kSlicesPerTask, [&](i64 begin, i64 end) {
    alignas(64) float values[kColumnsAtOnce];
    for (i64 item = begin; item < end; ++item) {
      const i64 row = item / slices;
      const i64 column = item % slices * kColumnsAtOnce;
      const i64 count = std::min(kColumnsAtOnce, w.columns - column);
      const i64 source = rows.source(row, w.rows);
      if (source == RowSelection::kElsewhere) continue;
      if (source == RowSelection::kOutOfRange) {
        job.report(KL_CAUSE_BAD_INDEX, job.axis(Op::kWanted).first + row);
        std::fill_n(values, count, float_from_bits(kNanBits));
      } else {
        decoder.decode(source, column, count, values);
      }
      if (job.variant != nullptr) {
        u8* to = static_cast<u8*>(y.data) + w.index_of(row, column) * bytes_of_dtype(y.dtype);
        job.variant->narrow(values, count, to, y.dtype);
      } else {
        for (i64 i = 0; i < count; ++i) store_float(y.data, y.dtype, w.index_of(row, column + i), values[i]);
      }
    }
  });
}

}  // namespace

template <>
Kernels kernels_of<op::Dequantize>() {
  return {.reference = dequantize_by_rows, .on_variant = dequantize_by_rows};
}

template <>
Kernels kernels_of<op::GatherPlain>() {
  return {.reference = dequantize_by_rows, .on_variant = dequantize_by_rows};
}

}  // namespace kernlet::cpu
