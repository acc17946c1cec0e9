// NF4 as bitsandbytes stores it. Blocks run over the flattened tensor, across row ends. Value 2i is the high nibble
// of byte i. A value is level[code] * scale.
#pragma once

#include "core/formats/nested_scales.hpp"

namespace kernlet {

struct Levels {
  float of[16];
};

struct Nf4 {
  static constexpr int kId = 1;
  static constexpr const char* kName = "nf4";
  static constexpr int kSmallestBlock = 32;
  static constexpr int kDefaultBlock = 64;
  static constexpr int kLargestBlock = 4096;
  static constexpr u32 kZeroCode = 7;  // Also fills the spare nibble, and blocks whose scale is 0 or NaN.

  static KL_PORTABLE constexpr Levels levels() {
    return {{-1.0F, -0x1.647362p-1F, -0x1.0cd660p-1F, -0x1.946540p-2F, -0x1.23449ap-2F, -0x1.7a6a7ep-3F,
             -0x1.74f0e2p-4F, 0.0F, 0x1.45f5fep-4F, 0x1.4995c6p-3F, 0x1.f809bap-3F, 0x1.5a0674p-2F, 0x1.c34970p-2F,
             0x1.200f56p-1F, 0x1.722766p-1F, 1.0F}};
  }

  // Entry i separates code i from i + 1. These are bitsandbytes' own: four lie an ulp off the midpoint.
  static KL_PORTABLE constexpr Levels thresholds() {
    return {{-0x1.b239b2p-1F, -0x1.38a4e0p-1F, -0x1.d70900p-2F, -0x1.5bd4ecp-2F, -0x1.e079d8p-3F, -0x1.1a7178p-3F,
             -0x1.74f0e2p-5F, 0x1.45f5fep-5F, 0x1.ec90c6p-4F, 0x1.a0cfc0p-3F, 0x1.2b05a8p-2F, 0x1.8ea7f2p-2F,
             0x1.00da06p-1F, 0x1.491b5ep-1F, 0x1.b913b2p-1F, 2.0F}};
  }

  // The code of a value that has been multiplied by its scale's reciprocal.
  static KL_PORTABLE u32 encode(float normalized) {
    constexpr Levels kThresholds = thresholds();
    u32 code = 0;
    for (const float threshold : kThresholds.of) code += normalized > threshold ? 1 : 0;
    return code;
  }

  // How far the code of value `index` is shifted in a little-endian word of codes.
  static KL_PORTABLE constexpr int shift_in_word(int index) { return 4 * (index ^ 1); }

  static KL_PORTABLE u32 code_at(const Weights& w, i64 index) {
    return (w.part<u8>(kCodes)[index >> 1] >> shift_in_word(static_cast<int>(index & 1))) & 15U;
  }

  static KL_PORTABLE float scale_at(const Weights& w, i64 index) {
    return nested::block_scale(w, index >> w.block_shift);
  }

  // `table` is levels(), wherever the caller reads it fastest.
  static KL_PORTABLE float value_at(const Weights& w, const Levels& table, i64 index) {
    return rounded_product(table.of[code_at(w, index)], scale_at(w, index));
  }

  // A piece of the tensor may start at any multiple of this many values.
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.block_size() << (w.nested ? nested::kGroupShift : 0); }

  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    if (role == kCodes) return {.bytes = divide_up<i64>(w.count, 2)};
    if (!w.nested) return role == kScales ? PartLayout{.bytes = 4 * w.block_count(), .alignment = 4} : PartLayout{};
    switch (role) {
      case kScales: return {.bytes = w.block_count()};
      case kScaleScales: return {.bytes = 4 * divide_up<i64>(w.block_count(), nested::kGroupSize), .alignment = 4};
      case kScaleTable: return {.bytes = i64{4} * nested::kTableSize, .alignment = 4, .shared = true};
      case kScaleOffset: return {.bytes = 4, .alignment = 4, .shared = true};
      default: return {};
    }
  }
};

}  // namespace kernlet
