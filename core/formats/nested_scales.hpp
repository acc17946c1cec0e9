// bitsandbytes' nested scales: each is one byte, and stands for table[byte] * (its group's scale) + offset.
#pragma once

#include "core/formats/weights.hpp"

namespace kernlet::nested {

constexpr int kGroupShift = 8;
constexpr int kGroupSize = 1 << kGroupShift;  // Scales that share a scale.
constexpr int kTableSize = 256;

KL_PORTABLE float decode(float table_value, float group_scale, float offset) {
  return rounded_sum(rounded_product(table_value, group_scale), offset);
}

// The scale of a block, nested or not.
KL_PORTABLE float block_scale(const Weights& w, i64 block) {
  if (!w.nested) return w.part<float>(kScales)[block];
  return decode(w.part<float>(kScaleTable)[w.part<u8>(kScales)[block]],
                w.part<float>(kScaleScales)[block >> kGroupShift], *w.part<float>(kScaleOffset));
}

// Edge `index` of [0.1, 1] cut into `cells`, measured from the nearer end. The doubles are exact, so it rounds once.
KL_PORTABLE float cell_edge(int index, int cells) {
  const double width = rounded_sum(1.0F, -0.1F) / static_cast<float>(cells);
  return static_cast<float>(index < (cells + 1) / 2 ? width * index + 0.1F : 1.0 - width * (cells - index));
}

// The signed "dynamic" map, ascending: 127 negatives, 0, 127 positives, 1. Decade d of 7 holds 2^d cell centres.
KL_PORTABLE float table_entry(int code) {
  if (code == 127) return 0.0F;
  if (code == 255) return 1.0F;
  const int rank = code < 127 ? 127 - code : code - 127;
  int cells = 64;
  double divisor = 1;
  for (; cells > rank; cells /= 2) divisor *= 10;
  const float centre = rounded_sum(cell_edge(rank - cells, cells), cell_edge(rank - cells + 1, cells)) * 0.5F;
  const float magnitude = rounded_product(centre, static_cast<float>(1 / divisor));
  return code < 127 ? -magnitude : magnitude;
}

// The code nearest to `centred` (a scale less the offset) within its group. A tie takes the even code.
KL_PORTABLE u8 encode(const float* table, float centred, float group_scale) {
  if (!(group_scale > 0)) return 0;
  const float value = rounded_product(centred, rounded_reciprocal(group_scale));
  int code = 0;
  for (int step = kTableSize / 2; step > 0; step /= 2) {
    const int upper = code + step;
    const float boundary = rounded_sum(table[upper - 1], table[upper]) * 0.5F;
    if (value > boundary || (value == boundary && upper % 2 == 0)) code = upper;
  }
  return static_cast<u8>(code);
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
