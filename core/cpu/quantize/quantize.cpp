// Quantizing: the plain reference, which also takes the blocks that a variant leaves.
#include <algorithm>

#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"
#include "core/formats/formats.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet::cpu {
namespace {

constexpr i64 kValuesPerTask = 65536;

// The values to quantize, of any type.
class Input {
 public:
  // `columns` are those of the quantized tensor. x is packed unless it is a matrix.
  Input(const Job& job, float limit, i64 columns, bool is_of_product)
      : job_(job),
        x_(job[is_of_product ? op::QuantizeInputs::kX : op::Quantize::kX]),
        limit_(limit),
        is_of_product_(is_of_product),
        stride_(x_.rank == 2 ? x_.strides[0] : columns),
        origin_(job.axis(op::Quantize::kValues).first * (x_.rank == 2 ? columns : 1)) {}

  [[nodiscard]] EncoderInput with(const float* given) const { return {x_.data, x_.dtype, stride_, given}; }

  [[gnu::noinline]] void load(i64 row, i64 column, int length, RunValues& values) const {
    with_float_type(x_.dtype, [&]<class T>(T) {
      for (int i = 0; i < length; ++i) values[i] = static_cast<const T*>(x_.data)[row * stride_ + column + i].widen();
    });
    std::fill(values + length, values + kRunLength, 0.0F);
  }

  // Where a run's column holds an outlier, clears the outliers themselves, or with `whole_columns` every value.
  void clear_outliers(i64 column, bool whole_columns, RunValues& values) const {
    const float threshold = is_of_product_ ? job_.options<op::QuantizeInputs>().outlier_threshold : 0;
    if (threshold == 0) return;
    const u32 columns = job_.data<const u32>(op::QuantizeInputs::kOutliers)[column / kRunLength];
    InputInt8::clear(values, whole_columns ? columns : InputInt8::outliers_in(values, threshold));
  }

  [[nodiscard]] bool is_fault(const Extremes& block) const { return block.is_fault(limit_, is_of_product_); }

  // Reports a run's first value that the format cannot take. Returns false if there is none.
  bool report_fault(i64 first, const RunValues& values) const {
    if (!Extremes::of(values).exceed(limit_)) return false;
    const float* found =
        std::ranges::find_if(values, [&](float value) { return magnitude_bits(value) > bits_of(limit_); });
    job_.report(is_finite(*found) ? KL_CAUSE_TOO_LARGE : KL_CAUSE_NOT_FINITE, origin_ + first + (found - values));
    return true;
  }

 private:
  const Job& job_;
  const kl_tensor& x_;
  float limit_;
  bool is_of_product_;
  i64 stride_;
  i64 origin_;
};

// Calls `visit` with the row, the column and the length of each run of a block.
template <class Visitor>
void for_each_run(const Weights& w, i64 block, const Visitor& visit) {
  const i64 first_row = block / w.blocks_per_row * w.block_rows;
  const i64 first_column = block % w.blocks_per_row * w.block_columns;
  for (i64 row = first_row; row < std::min(first_row + w.block_rows, w.rows); ++row) {
    for (i64 column = first_column; column < std::min(first_column + w.block_columns, w.columns);
         column += kRunLength) {
      visit(row, column, static_cast<int>(std::min<i64>(kRunLength, w.columns - column)));
    }
  }
}

// What depends on the format, so that the loops around it are compiled once.
struct ScaledEncoder {
  Scaling (*scaling_of_block)(const Weights& w, Extremes extremes);
  void (*store_scaling)(const Weights& w, i64 block, const Scaling& scaling);
  void (*store_run)(const Weights& w, i64 row, i64 column, int length, const Scaling& scaling, const float* given,
                    const RunValues& values);
};

[[gnu::noinline]] void encode_scaled_block(const ScaledEncoder& format, const Input& x, const Weights& w,
                                           const float* given, i64 block) {
  RunValues values;
  Extremes extremes{};
  if (w.one_scale) {
    extremes.above = bits_of(*given);
  } else {
    for_each_run(w, block, [&](i64 row, i64 column, int length) {
      x.load(row, column, length, values);
      x.clear_outliers(column, false, values);
      extremes.merge(Extremes::of(values));
    });
  }
  const Scaling scaling = format.scaling_of_block(w, extremes);
  if (!w.one_scale || block == 0) format.store_scaling(w, block, scaling);
  for_each_run(w, block, [&](i64 row, i64 column, int length) {
    x.load(row, column, length, values);
    x.clear_outliers(column, true, values);
    if (x.is_fault(extremes)) x.report_fault(w.index_of(row, column), values);
    format.store_run(w, row, column, length, scaling, given, values);
  });
}

template <class Format>
void encode_scaled_run(const Weights& w, i64 row, i64 column, int length, const Scaling& scaling, const float* given,
                       const RunValues& values) {
  const auto encode = [&](float value) { return Format::encode(scaling, given, value); };
  Format::store_run(w, row, column, length, encode_run<Format>(scaling, values, encode));
}

template <class Format>
void encode_scaled_block(const Input& x, const Weights& w, const float* given, i64 block) {
  encode_scaled_block({scaling_of_block<Format>, Format::store_scaling, encode_scaled_run<Format>}, x, w, given, block);
}

template <class Format>
void encode_gguf_block(const Input& x, const Weights& w, const float* /*given*/, i64 block) {
  RunValues values;
  x.load(0, block * kRunLength, kRunLength, values);
  Format::encode_block(values, x.report_fault(block * kRunLength, values),
                       w.part<u8>(kCodes) + block * Format::kBlockBytes);
}

using EncodeBlock = void (*)(const Input&, const Weights&, const float* given, i64 block);

[[gnu::noinline]] void encode_blocks(const Job& job, const Weights& w, float limit, const float* given, bool is_input,
                                     EncodeBlock reference) {
  const Input x(job, limit, w.columns, is_input);
  const EncoderInput plain = x.with(given);
  const bool is_plain =
      job.variant != nullptr && (!is_input || job.options<op::QuantizeInputs>().outlier_threshold == 0);
  const BlockEncoder fast = is_plain ? job.variant->encoder_for(w.format, is_input) : nullptr;
  const auto encode_range = [&](i64 begin, i64 end) {
    EncodedBlock block{begin, begin / w.blocks_per_row * w.block_rows, begin % w.blocks_per_row * w.block_columns, 0,
                       0};
    for (; block.index < end; ++block.index) {
      block.rows = std::min(w.block_rows, w.rows - block.row);
      block.columns = std::min(w.block_columns, w.columns - block.column);
      if (fast == nullptr || block.columns % kRunLength != 0 || !fast(plain, w, block))
        reference(x, w, given, block.index);
      block.column += w.block_columns;
      if (block.column < w.columns) continue;
      block.column = 0;
      block.row += w.block_rows;
    }
  };
  parallel_for(job.threads, divide_up(w.rows, w.block_rows) * w.blocks_per_row,
               divide_up(divide_up(kValuesPerTask, w.block_rows), w.block_columns), encode_range);
}

template <class Format>
void encode_two_level(const Job& job, const Weights& w, float largest) {
  const Input x(job, Format::limit(w), w.columns, false);
  parallel_for(job.threads, divide_up<i64>(w.count, kRunLength), kValuesPerTask / kRunLength, [&](i64 begin, i64 end) {
    for (i64 first = begin * kRunLength; first < end * kRunLength; first += kRunLength) {
      const auto length = static_cast<int>(std::min<i64>(kRunLength, w.count - first));
      RunValues values;
      x.load(0, first, length, values);
      x.report_fault(first, values);
      Format::encode_run(w, first, length, values, largest);
    }
  });
}

void quantize_by_blocks(const Job& job) {
  using Op = op::Quantize;
  Weights w = weights_of(job[Op::kQ]);
  if (job[Op::kScales].dtype != 0) w.parts[kScales] = job[Op::kScales].data;
  if (w.one_scale) {  // The scale is known, so any slice may stand for a block.
    w.block_columns = kValuesPerTask;
    w.blocks_per_row = divide_up(w.columns, w.block_columns);
  }
  const auto* given = job.data<const float>(Op::kGiven);
  with_format(w.format, [&]<class Format>(Format) {
    if constexpr (Format::kEncoder == Encoder::kScaled) {
      encode_blocks(job, w, Format::limit(w), given, false, encode_scaled_block<Format>);
    } else if constexpr (Format::kEncoder == Encoder::kTwoLevel) {
      encode_two_level<Format>(job, w, *given);
    } else if constexpr (Format::kEncoder == Encoder::kWholeBlock) {
      encode_blocks(job, w, Format::limit(w), given, false, encode_gguf_block<Format>);
    }
  });
}

void quantize_inputs_by_blocks(const Job& job) {
  const Weights w = weights_of(job[op::QuantizeInputs::kQ]);
  FormatList<InputInt8, Fp8E4m3, Fp8E5m2>::for_each([&]<class Format>(Format) {
    if (Format::kId == w.format) encode_blocks(job, w, Format::limit(w), nullptr, true, encode_scaled_block<Format>);
  });
}

void find_outliers_reference(const Job& job) {
  using Op = op::FindOutliers;
  const kl_tensor& matrix = job[Op::kX];
  const Input x(job, 0, matrix.shape[1], true);
  auto* words = job.data<u32>(Op::kOutliers);
  parallel_for(job.threads, job[Op::kOutliers].shape[0], 16, [&](i64 begin, i64 end) {
    if (job.axis(Op::kTokens).first == 0) std::fill(words + begin, words + end, 0);
    for (i64 row = 0; row < matrix.shape[0]; ++row) {
      for (i64 run = begin; run < end; ++run) {
        RunValues values;
        x.load(row, run * kRunLength, static_cast<int>(std::min<i64>(kRunLength, matrix.shape[1] - run * kRunLength)),
               values);
        words[run] |= InputInt8::outliers_in(values, job.options<Op>().outlier_threshold);
      }
    }
  });
}

}  // namespace

template <>
Kernels kernels_of<op::Quantize>() {
  return {.reference = quantize_by_blocks, .on_variant = quantize_by_blocks, .has_scalar_variant = false};
}

template <>
Kernels kernels_of<op::QuantizeInputs>() {
  return {.reference = quantize_inputs_by_blocks, .on_variant = quantize_inputs_by_blocks, .has_scalar_variant = false};
}

template <>
Kernels kernels_of<op::FindOutliers>() {
  return {.reference = find_outliers_reference};
}

}  // namespace kernlet::cpu
