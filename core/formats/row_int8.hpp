// bitsandbytes' row-wise int8 (LLM.int8). A row's scale is its largest magnitude, not yet divided by 127.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet {

struct RowInt8 : ByteCodes {
  static constexpr int kId = 4;
  static constexpr const char* kName = "int8";
  static constexpr Rules kRules{.default_block = kWhole};
  static constexpr float kLargestCode = 127;

  static KL_PORTABLE bool is_flat(const Weights& /*w*/) { return false; }
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.columns; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    if (role == kScales) return {.bytes = 4 * w.rows * w.blocks_per_row, .alignment = 4};
    return {.bytes = role == kCodes ? w.count : 0};
  }

  struct Run {
    RunCodes<8> codes;
    float scale;
    [[nodiscard]] KL_PORTABLE float at(const float* /*table*/, int i) const { return decode(codes.byte(i), scale); }
  };

  static KL_PORTABLE float decode(u32 code, float scale) {
    return rounded_product(rounded_product(static_cast<float>(static_cast<signed char>(code)), scale),
                           1 / kLargestCode);
  }
  static KL_PORTABLE float value_at(const Weights& w, i64 row, i64 column) {
    return decode(w.part<u8>(kCodes)[w.index_of(row, column)], w.part<float>(kScales)[row]);
  }

  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    return {load_run(w, row, column, length), w.part<float>(kScales)[row]};
  }

  // Values are rounded to f16 first, as bitsandbytes does.
  static KL_PORTABLE float limit(const Weights& /*w*/) { return kLargestHalf; }
  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    const float largest = F16::from(float_from_bits(extremes.largest())).widen();
    const Scaling plain = Scaling::by(scale_of_block(magnitude_bits(largest)));
    return {plain.scale, rounded_product(kLargestCode, plain.factor)};
  }
  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    return nearest_integer(rounded_product(F16::from(value).widen(), scaling.factor)) & 255;
  }
};

// The same format, as matmul encodes its input. Values are not rounded to f16 first, so they may be far larger.
struct InputInt8 : RowInt8 {
  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p120F; }
  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    const Scaling plain = Scaling::by(scale_of_block(extremes.largest() < bits_of(0x1p-120F) ? 0 : extremes.largest()));
    return {plain.scale, rounded_product(kLargestCode, plain.factor)};
  }
  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    return nearest_integer(rounded_product(value, scaling.factor)) & 255;
  }

  // A bit for each value whose magnitude is not below the threshold, as NaN's is not.
  static KL_PORTABLE u32 outliers_in(const RunValues& values, float threshold) {
    u32 found = 0;
    KL_UNROLL
    for (int i = 0; i < kRunLength; ++i) found |= magnitude_bits(values[i]) >= bits_of(threshold) ? 1U << i : 0;
    return found;
  }
  static KL_PORTABLE void clear(RunValues& values, u32 which) {
    KL_UNROLL
    for (int i = 0; i < kRunLength; ++i) values[i] = (which >> i & 1) != 0 ? 0.0F : values[i];
  }
};

}  // namespace kernlet

namespace kernlet::recipe {
using int8 = RowInt8;
using input_int8 = InputInt8;
}  // namespace kernlet::recipe
