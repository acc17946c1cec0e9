// The plain reference for quantizing and dequantizing.
#include <algorithm>
#include <array>
#include <mutex>

#include "core/base/tensors.hpp"
#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"

namespace kernlet::cpu {
namespace {

constexpr int64_t kValuesPerTask = 65536;  // A multiple of every block size.

void report_not_finite(kl_report& report, uint64_t index) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (report.position == 0 || index + 1 < report.position) report = {KL_BAD_DATA, KL_CAUSE_NOT_FINITE, index + 1};
}

// Encodes values [begin, end), which are one block, and gives its scale.
template <class Format, class T>
float quantize_block(const T* x, int64_t begin, int64_t end, u8* codes) {
  constexpr int64_t kRun = Format::kSmallestBlock;
  u32 largest = 0;
  for (int64_t i = begin; i < end; ++i) largest = std::max(largest, magnitude_bits(x[i].widen()));
  const float scale = scale_of_block(largest);
  const float reciprocal = scale > 0 ? rounded_reciprocal(scale) : 0.0F;
  for (int64_t start = begin; start < end; start += kRun) {
    const int64_t length = std::min(kRun, end - start);
    std::array<float, kRun> normalized{};
    if (scale > 0) {
      for (int64_t i = 0; i < length; ++i) normalized[i] = rounded_product(x[start + i].widen(), reciprocal);
    }
    std::array<u32, kRun> run{};
    for (int64_t i = 0; i < kRun; ++i) run[i] = Format::encode(normalized[i]);
    for (int64_t i = 0; i < length; i += 2) {
      codes[(start + i) / 2] =
          static_cast<u8>(run[i] << Format::shift_in_word(0) | run[i + 1] << Format::shift_in_word(1));
    }
  }
  return scale;
}

template <class Format, class T>
void quantize(const Job& job, const T* x, const Weights& w) {
  auto* scales = static_cast<float*>(job.tensor(2).data);
  parallel_for(job.threads, w.count, kValuesPerTask, [&](int64_t begin, int64_t end) {
    bool finite = true;
    for (int64_t start = begin; start < end; start += w.block_size()) {
      const float scale =
          quantize_block<Format>(x, start, std::min<int64_t>(start + w.block_size(), end), w.part<u8>(kCodes));
      scales[start >> w.block_shift] = scale;
      finite = finite && is_finite(scale);
    }
    if (finite) return;
    const T* first = std::find_if(x + begin, x + end, [](T value) { return !is_finite(value.widen()); });
    report_not_finite(*job.job.call->report, job.job.origin + (first - x));
  });
}

template <class Format, class T>
void dequantize(const Job& job, const Weights& w, T* y) {
  parallel_for(job.threads, w.count, kValuesPerTask, [&](int64_t begin, int64_t end) {
    constexpr Levels kLevels = Format::levels();
    for (int64_t start = begin; start < end; start += w.block_size()) {
      const float scale = Format::scale_at(w, start);
      std::array<T, std::size(kLevels.of)> values{};
      for (size_t code = 0; code < values.size(); ++code) {
        values[code] = T::from(rounded_product(kLevels.of[code], scale));
      }
      const int64_t stop = std::min<int64_t>(start + w.block_size(), end);
      for (int64_t i = start; i < stop; ++i) y[i] = values[Format::code_at(w, i)];
    }
  });
}

// Encodes one group of scales and gives the group's own scale.
float nest_group(std::span<const float> scales, const float* table, float offset, u8* codes) {
  u32 largest = 0;
  for (const float scale : scales) largest = std::max(largest, magnitude_bits(rounded_sum(scale, -offset)));
  const float group_scale = scale_of_block(largest);
  for (const float scale : scales) *codes++ = nested::encode(table, rounded_sum(scale, -offset), group_scale);
  return group_scale;
}

}  // namespace

void quantize_reference(const Job& job) {
  const kl_tensor& x = job.tensor(0);
  const kl_quantized& q = job.quantized(1);
  with_format(q.format, [&]<class Format>(Format) {
    with_float_type(x.dtype, [&]<class T>(T) { quantize<Format>(job, static_cast<const T*>(x.data), weights_of(q)); });
  });
}

void dequantize_reference(const Job& job) {
  const kl_quantized& q = job.quantized(0);
  const kl_tensor& y = job.tensor(1);
  with_format(q.format, [&]<class Format>(Format) {
    with_float_type(y.dtype, [&]<class T>(T) { dequantize<Format>(job, weights_of(q), static_cast<T*>(y.data)); });
  });
}

void sum_scales_reference(const Job& job) {
  const kl_tensor& scales = job.tensor(0);
  auto* sums = static_cast<u64*>(job.tensor(1).data);
  for (const float scale : std::span(static_cast<const float*>(scales.data), scales.shape[0])) {
    const nested::SumTerm term = nested::sum_term(scale);
    sums[term.bin] += term.amount;
  }
  sums[nested::kSumBins] += scales.shape[0];
}

void nest_scales_reference(const Job& job) {
  const std::span scales(static_cast<const float*>(job.tensor(0).data), job.tensor(0).shape[0]);
  const Weights w = weights_of(job.quantized(2));
  auto* table = w.part<float>(kScaleTable);
  float& offset = *w.part<float>(kScaleOffset);
  parallel_for(1, 1, 1, [&](int64_t, int64_t) {  // For its rounding mode.
    for (int code = 0; code < nested::kTableSize; ++code) table[code] = nested::table_entry(code);
    offset = nested::mean(static_cast<const u64*>(job.tensor(1).data));
  });
  parallel_for(job.threads, std::ssize(scales), kValuesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += nested::kGroupSize) {
      const auto group = scales.subspan(start, std::min<int64_t>(nested::kGroupSize, end - start));
      w.part<float>(kScaleScales)[start >> nested::kGroupShift] =
          nest_group(group, table, offset, w.part<u8>(kScales) + start);
    }
  });
}

}  // namespace kernlet::cpu
