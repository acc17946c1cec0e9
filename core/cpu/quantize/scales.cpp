// The steps of quantizing that come before or after the values are encoded.
#include <algorithm>
#include <mutex>
#include <span>

#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/nested_scales.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet::cpu {
namespace {

constexpr int64_t kValuesAtOnce = 65536;

// Encodes one group of scales and gives the group's own scale.
float nest_group(std::span<const float> scales, const float* table, float offset, u8* codes) {
  u32 largest = 0;
  for (const float scale : scales) largest = std::max(largest, magnitude_bits(rounded_sum(scale, -offset)));
  const float group_scale = scale_of_block(largest);
  for (const float scale : scales) *codes++ = nested::encode(table, scale, group_scale, offset);
  return group_scale;
}

void set_table_reference(const Job& job) {
  const kl_tensor& given = job[op::SetTable::kGiven];
  auto* table = job.data<float>(op::SetTable::kTable);
  parallel_for(1, 1, 1, [&](int64_t, int64_t) {  // A task runs in the default rounding mode.
    for (int code = 0; code < Map8::kTableSize; ++code) {
      table[code] = given.dtype != 0 ? static_cast<const float*>(given.data)[code] : Map8::dynamic_level(code);
      if (Map8::is_in_order(table, code)) continue;
      job.report(KL_CAUSE_BAD_TABLE, code);
      std::fill_n(table, Map8::kTableSize, float_from_bits(kNanBits));
      return;
    }
  });
}

void find_largest_reference(const Job& job) {
  const kl_tensor& x = job[op::FindLargest::kX];
  u32& largest = *job.data<u32>(op::FindLargest::kLargest);
  std::mutex mutex;
  parallel_for(job.threads, x.shape[0], kValuesAtOnce, [&](int64_t begin, int64_t end) {
    u32 own = 0;
    with_float_type(x.dtype, [&]<class T>(T) {
      for (int64_t i = begin; i < end; ++i)
        own = std::max(own, magnitude_bits(static_cast<const T*>(x.data)[i].widen()));
    });
    const std::lock_guard lock(mutex);
    largest = std::max(largest, own);
  });
}

void sum_scales_reference(const Job& job) {
  const kl_tensor& scales = job[op::SumScales::kScales];
  auto* sums = job.data<u64>(op::SumScales::kSums);
  for (const float scale : std::span(static_cast<const float*>(scales.data), scales.shape[0])) {
    const nested::SumTerm term = nested::sum_term(scale);
    sums[term.bin] += term.amount;
  }
  sums[nested::kSumBins] += scales.shape[0];
}

void nest_scales_reference(const Job& job) {
  using Op = op::NestScales;
  const std::span scales(job.data<const float>(Op::kScales), job[Op::kScales].shape[0]);
  const Weights w = weights_of(job[Op::kQ]);
  auto* table = w.part<float>(kScaleTable);
  float& offset = *w.part<float>(kScaleOffset);
  parallel_for(1, 1, 1, [&](int64_t, int64_t) {  // A task runs in the default rounding mode.
    for (int code = 0; code < nested::kTableSize; ++code) table[code] = Map8::dynamic_level(code);
    offset = nested::mean(job.data<const u64>(Op::kSums));
  });
  parallel_for(job.threads, std::ssize(scales), kValuesAtOnce, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += nested::kGroupSize) {
      const auto group = scales.subspan(start, std::min<int64_t>(nested::kGroupSize, end - start));
      w.part<float>(kScaleScales)[start >> nested::kGroupShift] =
          nest_group(group, table, offset, w.part<u8>(kScales) + start);
    }
  });
}

}  // namespace

template <>
Kernels kernels_of<op::SetTable>() {
  return {.reference = set_table_reference};
}

template <>
Kernels kernels_of<op::FindLargest>() {
  return {.reference = find_largest_reference};
}

template <>
Kernels kernels_of<op::SumScales>() {
  return {.reference = sum_scales_reference};
}

template <>
Kernels kernels_of<op::NestScales>() {
  return {.reference = nest_scales_reference};
}

}  // namespace kernlet::cpu
