#include "core/cpu/quantize/row_decoder.hpp"

#include "core/formats/formats.hpp"

namespace kernlet::cpu {
namespace {

template <class Format>
void decode_runs(const Weights& w, const float* table, i64 row, i64 column, i64 count, float* __restrict out) {
  for (i64 done = 0; done < count; done += kRunLength) {
    const auto run = Format::fetch(w, row, column + done, static_cast<int>(lesser<i64>(kRunLength, count - done)));
#pragma GCC unroll 32
    for (int i = 0; i < kRunLength; ++i) out[done + i] = run.at(table, i);
  }
}

// Its rows are `blocks_per_row` values apart.
template <class T>
void widen_values(const Weights& w, const float* /*table*/, i64 row, i64 column, i64 count, float* out) {
  for (i64 i = 0; i < count; ++i) out[i] = w.part<T>(kCodes)[row * w.blocks_per_row + column + i].widen();
}

bool is_in_range(const Weights& w, i64 stored) { return stored >= 0 && stored < w.columns; }

template <class Format>
void decode_reordered(const Weights& w, const float* /*table*/, i64 row, i64 column, i64 count, float* out) {
  for (i64 i = 0; i < count; ++i) {
    const i64 stored = w.part<int>(kColumnOrder)[column + i];
    out[i] = is_in_range(w, stored) ? Format::value_at(w, row, stored) : float_from_bits(kNanBits);
  }
}

}  // namespace

RowDecoder::RowDecoder(const Job& job, const kl_quantized& q) : w_(weights_of(q)) {
  if (w_.format == kDenseFormat) {
    w_.parts[kCodes] = q.view.data;
    w_.blocks_per_row = q.view.strides[0];
    with_float_type(q.view.dtype, [&]<class T>(T) { decode_ = widen_values<T>; });
  }
  with_format(w_.format, [&]<class Format>(Format) {
    for (int code = 0; code < Format::kTableSize; ++code) table_[code] = Format::level(w_, code);
    decode_ = decode_runs<Format>;
    if constexpr ((Format::kRules.flags & kReordered) != 0) {
      if (w_.has(kReordered)) decode_ = decode_reordered<Format>;
    }
  });
  for (i64 column = 0; w_.has(kReordered) && column < w_.columns; ++column) {
    if (!is_in_range(w_, w_.part<int>(kColumnOrder)[column])) job.report(KL_CAUSE_BAD_ORDER, column);
  }
}

}  // namespace kernlet::cpu
