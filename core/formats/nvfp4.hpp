// NVIDIA's NVFP4, as safetensors checkpoints store it. Value 2i is the low nibble of byte i. Each 16 share an E4M3
// scale, and each `block_rows` rows an f32 global scale. A value is E2M1 * (scale * global).
#pragma once

#include "core/formats/minifloat.hpp"
#include "core/formats/runs.hpp"

namespace kernlet {

struct Nvfp4 : FormatDefaults {
  static constexpr int kId = 10;
  static constexpr const char* kName = "nvfp4";
  static constexpr Rules kRules{.default_block = kHalfRun, .column_multiple = kHalfRun, .default_block_rows = kWhole};
  static constexpr Encoder kEncoder = Encoder::kTwoLevel;
  static constexpr int kTableSize = 16;
  static constexpr int kCodeBits = 4;
  static constexpr int kSubBlock = kHalfRun;

  static KL_PORTABLE bool is_flat(const Weights& w) { return w.one_scale; }
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.one_scale ? kRunLength : w.block_rows * w.columns; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    const i64 globals = w.count > 0 ? divide_up(w.rows, w.block_rows) : 0;
    switch (role) {
      case kCodes: return {.bytes = w.count / 2};
      case kScales: return {.bytes = w.count / kHalfRun};
      case kScaleScales: return {.bytes = 4 * globals, .alignment = 4, .shared = w.one_scale};
      default: return {};
    }
  }

  using Run = TableRun<1>;
  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return E2m1::decode(code); }
  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    const i64 index = w.index_of(row, column);
    const u8* scales = w.part<u8>(kScales) + index / kHalfRun;
    const float global = w.part<float>(kScaleScales)[w.one_scale ? 0 : row / w.block_rows];
    return {RunCodes<4>::load(w.part<u8>(kCodes) + (index >> 1), length / 2),
            {rounded_product(E4m3::decode(scales[0]), global),
             rounded_product(E4m3::decode(scales[length > kHalfRun ? 1 : 0]), global)}};
  }

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p127F; }

  // The largest magnitude takes the top code and the top scale.
  static KL_PORTABLE float global_scale(float largest) {
    const float top = rounded_quotient(largest, E2m1::largest() * E4m3::largest());
    return scale_of_block(bits_of(largest) > bits_of(limit({})) ? kNanBits : magnitude_bits(top));
  }

  // `w` has one global scale, and `first` counts its values.
  static KL_PORTABLE void encode_run(const Weights& w, i64 first, int length, const RunValues& values, float largest) {
    const float global = global_scale(largest);
    if (first == 0) *w.part<float>(kScaleScales) = global;
    RunCodes<4> codes{};
    KL_UNROLL
    for (int start = 0; start < kRunLength; start += kHalfRun) {
      u32 own = 0;
      KL_UNROLL
      for (int i = start; i < start + kHalfRun; ++i) own = greater(own, magnitude_bits(values[i]));
      const float share = rounded_quotient(float_from_bits(own), rounded_product(E2m1::largest(), global));
      const u32 scale = global > 0 ? E4m3::encode(share) : 0;
      if (start < length) w.part<u8>(kScales)[(first + start) / kHalfRun] = static_cast<u8>(scale);
      const float step = rounded_product(E4m3::decode(scale), global);
      if (!(step > 0)) continue;
      KL_UNROLL
      for (int i = start; i < start + kHalfRun; ++i)
        codes.put_bits(4 * i, 4, E2m1::encode(rounded_quotient(values[i], step)));
    }
    codes.store(w.part<u8>(kCodes) + (first >> 1), length / 2);
  }
};

}  // namespace kernlet

namespace kernlet::recipe {
using nvfp4 = Nvfp4;
}  // namespace kernlet::recipe
