// bitsandbytes' nested scales: each is one byte, and stands for table[byte] * (its group's scale) + offset.
#pragma once

#include "core/formats/map8.hpp"

namespace kernlet::nested {

constexpr int kGroupShift = 8;
constexpr int kGroupSize = 1 << kGroupShift;  // Scales that share a scale.
constexpr int kTableSize = Map8::kTableSize;

KL_PORTABLE float decode(float table_value, float group_scale, float offset) {
  return rounded_sum(rounded_product(table_value, group_scale), offset);
}

// The scale of a block, nested or not.
KL_PORTABLE float block_scale(const Weights& w, i64 block) {
  if (!w.has(kNested)) return w.part<float>(kScales)[block];
  return decode(w.part<float>(kScaleTable)[w.part<u8>(kScales)[block]],
                w.part<float>(kScaleScales)[block >> kGroupShift], *w.part<float>(kScaleOffset));
}

// The code of a scale within its group. It is the nearest, unless that takes the scale past the largest number of f16
// or bf16.
KL_PORTABLE u8 encode(const float* table, float scale, float group_scale, float offset) {
  if (!(group_scale > 0)) return 0;
  constexpr float kLargestBf16 = 0x1.fep127F;
  const u32 code = Map8::nearest(table, rounded_product(rounded_sum(scale, -offset), rounded_reciprocal(group_scale)));
  const float decoded = decode(table[code], group_scale, offset);
  return static_cast<u8>(code > 0 && (outgrows_half(scale, decoded) || decoded > kLargestBf16) ? code - 1 : code);
}

// The offset is the mean of the scales. They are summed as integers, in bins of eight exponents, so the result does
// not depend on the order. The entry after the bins counts the scales.
constexpr int kSumBins = 32;
constexpr int kSumEntries = kSumBins + 1;

struct SumTerm {
  int bin;
  u32 amount;  // Below 2^31, in units of 2^(8 * bin - 150).
};

// A scale is zero, normal or NaN. NaN counts as zero.
KL_PORTABLE SumTerm sum_term(float scale) {
  const u32 exponent = magnitude_bits(scale) >> 23;
  if (exponent == 0 || exponent == 255) return {0, 0};
  return {static_cast<int>(exponent / 8), ((bits_of(scale) & 0x7FFFFFU) | 0x800000U) << (exponent % 8)};
}

KL_PORTABLE float mean(const u64* sums) {
  double total = 0;
  double unit = 0x1p-150;
  for (int bin = 0; bin < kSumBins; ++bin) {
    total += static_cast<double>(sums[bin]) * unit;  // The product is exact, so fusing it changes nothing.
    unit *= 256;
  }
  return sums[kSumBins] == 0 ? 0.0F : static_cast<float>(total / static_cast<double>(sums[kSumBins]));
}

}  // namespace kernlet::nested
