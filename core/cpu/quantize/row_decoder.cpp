#include "core/cpu/quantize/row_decoder.hpp"

#include "core/formats/formats.hpp"

namespace kernlet::cpu {
namespace {

template <class Run>
[[gnu::noinline]] void expand_run(const Run& run, const float* table, float* __restrict out) {
  for (int i = 0; i < kRunLength; ++i) out[i] = run.at(table, i);
}

template <class Format>
void decode_runs(const Weights& w, const float* table, i64 row, i64 column, i64 count, float* __restrict out) {
  for (i64 done = 0; done < count; done += kRunLength) {
    expand_run(Format::fetch(w, row, column + done, static_cast<int>(lesser<i64>(kRunLength, count - done))), table,
               out + done);
  }
}

// A GGUF type's rows are whole runs, so a variant never leaves any to this, and it may be compiled for size.
template <class Format>
[[gnu::cold]] void decode_blocks(const Weights& w, const float* table, i64 row, i64 column, i64 count, float* out) {
  for (i64 done = 0; done < count; done += kRunLength)
    expand_run(Format::fetch(w, row, column + done, kRunLength), table, out + done);
}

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

RowDecoder::RowDecoder(const Job& job, const kl_quantized& q) : w_(weights_of(q)), variant_(job.variant) {
  if (variant_ != nullptr) unpack_ = unpacker_for(w_);
  if (w_.format == kDenseFormat) {
    dense_dtype_ = q.view.dtype;
    with_float_type(q.view.dtype, [&]<class T>(T) { reference_ = widen_values<T>; });
  }
  with_format(w_.format, [&]<class Format>(Format) {
    for (int code = 0; code < Format::kTableSize; ++code) table_[code] = Format::level(w_, code);
    if constexpr (requires { Format::kBlockBytes; }) {
      reference_ = decode_blocks<Format>;
    } else {
      reference_ = decode_runs<Format>;
    }
    if constexpr ((Format::kRules.flags & kReordered) != 0) {
      if (w_.has(kReordered)) reference_ = decode_reordered<Format>;
    }
  });
  for (i64 column = 0; w_.has(kReordered) && column < w_.columns; ++column) {
    if (!is_in_range(w_, w_.part<int>(kColumnOrder)[column])) job.report(KL_CAUSE_BAD_ORDER, column);
  }
}

void RowDecoder::decode(i64 row, i64 column, i64 count, float* out) const {
  if (variant_ != nullptr && dense_dtype_ != 0) {
    const i64 first = (row * w_.blocks_per_row + column) * bytes_of_dtype(dense_dtype_);
    variant_->widen(w_.part<u8>(kCodes) + first, dense_dtype_, count, out);
    return;
  }
  i64 done = 0;
  while (unpack_ != nullptr && count - done >= kRunLength) {
    const auto run_count = static_cast<int>(lesser<i64>((count - done) / kRunLength, UnpackedRuns::kMostRuns));
    UnpackedRuns runs;
    unpack_(w_, row, column + done, run_count, runs);
    variant_->expand(runs, run_count, table_, out + done);
    done += i64{run_count} * kRunLength;
  }
  if (done < count) reference_(w_, table_, row, column + done, count - done, out + done);
}

}  // namespace kernlet::cpu
