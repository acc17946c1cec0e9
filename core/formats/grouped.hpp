// Unsigned integers in groups along a row, which GPTQ and AWQ convert to. A value is scale * (code - zero).
//
// Rows of fewer than 8 bits are padded to whole runs. A row of 2 or 3 bits is one stream, lowest bit first. A run of 4
// bits is four words in the order that tensor cores take: column 8p + 2t + h is nibble p + 4h of word t, so one mask
// gives lane t a pair of neighbours.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet {

template <int kBits>
struct Grouped : FormatDefaults {
  static constexpr int kId = kBits == 4 ? 5 : (kBits == 8 ? 6 : 10 + kBits);
  static constexpr const char* kName =
      kBits < 4 ? (kBits == 2 ? "int2_grouped" : "int3_grouped") : (kBits == 4 ? "int4_grouped" : "int8_grouped");
  static constexpr Rules kRules{
      .default_block = 128, .blocks = Blocks::kRuns, .flags = kZeroPoints | kReordered, .has_scale_dtype = true};
  static constexpr int kCodeBits = kBits;
  static constexpr int kLargestCode = (1 << kBits) - 1;
  static constexpr int kMiddle = 1 << (kBits - 1);  // The zero of a symmetric tensor.
  static constexpr int kRunBytes = kRunLength * kBits / 8;

  static KL_PORTABLE bool is_flat(const Weights& /*w*/) { return false; }
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.columns; }
  static KL_PORTABLE i64 row_bytes(i64 columns) {
    return kBits == 8 ? columns : divide_up<i64>(columns, kRunLength) * kRunBytes;
  }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    const int scale_bytes = w.scale_dtype == F32::kDtype ? 4 : 2;
    const i64 groups = w.rows * w.blocks_per_row;
    switch (role) {
      case kCodes: return {.bytes = w.rows * row_bytes(w.columns)};
      case kScales: return {.bytes = groups * scale_bytes, .alignment = scale_bytes};
      case kZeros: return {.bytes = w.has(kZeroPoints) ? groups : 0};
      case kColumnOrder: return {.bytes = w.has(kReordered) ? 4 * w.columns : 0, .alignment = 4, .shared = true};
      default: return {};
    }
  }

  // Where a row holds the code of a column, counted in codes.
  template <class Index>
  static KL_PORTABLE constexpr Index slot_of(Index column) {
    if (kBits != 4) return column;
    return (column & ~Index{31}) | (column & 6) << 2 | (column & 1) << 2 | (column >> 3 & 3);
  }

  // A group's scale and zero as they are stored, so that nothing waits for the loads until the first use.
  struct Group {
    u32 scale_bits;
    u32 zero;

    [[nodiscard]] KL_PORTABLE float scale(const Weights& w) const {
      if (w.scale_dtype == F16::kDtype) return F16{static_cast<u16>(scale_bits)}.widen();
      return float_from_bits(w.scale_dtype == Bf16::kDtype ? scale_bits << 16 : scale_bits);
    }
  };

  static KL_PORTABLE Group group_at(const Weights& w, i64 row, i64 index_in_row) {
    const i64 index = row * w.blocks_per_row + index_in_row;
    return {w.scale_dtype == F32::kDtype ? bits_of(w.part<float>(kScales)[index]) : w.part<u16>(kScales)[index],
            w.has(kZeroPoints) ? w.part<u8>(kZeros)[index] : u32{kMiddle}};
  }

  struct Run {
    RunCodes<kBits> codes;
    float scale;
    u32 zero;
    [[nodiscard]] KL_PORTABLE float at(const float* /*table*/, int i) const {
      const u32 code =
          kBits == 8 ? codes.byte(i) : (kBits == 4 ? codes.nibble(slot_of(i)) : codes.bits(i * kBits, kBits));
      return rounded_product(scale, difference_of(code, zero));
    }
  };

  // The next two count columns as they are stored. The column order says where each of the tensor's columns is.
  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    const Group group = group_at(w, row, column / w.block_columns);
    return {RunCodes<kBits>::load(codes_of(w, row, column), kBits == 8 ? length : kRunBytes), group.scale(w),
            group.zero};
  }

  static KL_PORTABLE float value_at(const Weights& w, i64 row, i64 column) {
    const i64 slot = slot_of(column);
    const u8* bytes = codes_of(w, row, slot);
    const auto shift = static_cast<int>(slot * kBits % 8);
    const u32 code = ((bytes[0] | (kBits == 3 && shift > 8 - kBits ? bytes[1] << 8 : 0)) >> shift) & kLargestCode;
    const Group group = group_at(w, row, column / w.block_columns);
    return rounded_product(group.scale(w), difference_of(code, group.zero));
  }

  static KL_PORTABLE float limit(const Weights& w) {
    return w.scale_dtype == F16::kDtype ? kLargestHalf * (kMiddle - 1) : 0x1p126F;
  }

  // The scale is rounded up to its type, so that the codes still reach the extremes.
  static KL_PORTABLE Scaling scaling_for(const Weights& w, const Extremes& extremes) {
    const float below = float_from_bits(w.has(kZeroPoints) ? extremes.below : extremes.largest());
    const float above = float_from_bits(w.has(kZeroPoints) ? extremes.above : extremes.largest());
    const float exact = scale_of_block(magnitude_bits(rounded_quotient(rounded_sum(below, above), kLargestCode)));
    Scaling scaling = Scaling::by(with_float_type(w.scale_dtype, [&]<class T>(T) {
      T stored = T::from(exact);
      if constexpr (sizeof(T) == 2) stored.bits += stored.widen() < exact ? 1 : 0;
      return stored.widen();
    }));
    const bool shifted = w.has(kZeroPoints) && scaling.factor > 0;
    scaling.zero = shifted ? nearest_integer(rounded_product(below, scaling.factor)) : kMiddle;
    if (!extremes.exceed(kLargestHalf / 2) || extremes.exceed(kLargestHalf)) return scaling;
    // Where the nearest code lies past the top of f16, a lower factor leads to the one before it.
    const float largest = greater(below, above);
    const auto steps = static_cast<float>(nearest_integer(rounded_product(largest, scaling.factor)));
    // 0.5625 is just over half a step, so that the largest value rounds down.
    if (outgrows_half(largest, rounded_product(scaling.scale, steps)))
      scaling.factor = rounded_quotient(steps - 0.5625F, largest);
    return scaling;
  }

  static KL_PORTABLE void store_scaling(const Weights& w, i64 block, const Scaling& scaling) {
    store_float(w.parts[kScales], w.scale_dtype, block, scaling.scale);
    if (w.has(kZeroPoints)) w.part<u8>(kZeros)[block] = static_cast<u8>(scaling.zero);
  }

  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    return lesser(greater(nearest_integer(rounded_product(value, scaling.factor)) + scaling.zero, 0), +kLargestCode);
  }

  static KL_PORTABLE void store_run(const Weights& w, i64 row, i64 column, int length, const RunCodes<kBits>& codes) {
    codes.store(codes_of(w, row, column), kBits == 8 ? length : kRunBytes);
  }

  static KL_PORTABLE u8* codes_of(const Weights& w, i64 row, i64 slot) {
    return w.part<u8>(kCodes) + row * row_bytes(w.columns) + (slot * kBits >> 3);
  }
};

}  // namespace kernlet

namespace kernlet::recipe {
using int2_grouped = Grouped<2>;
using int3_grouped = Grouped<3>;
using int4_grouped = Grouped<4>;
using int8_grouped = Grouped<8>;
}  // namespace kernlet::recipe
