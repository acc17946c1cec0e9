// NF4 and FP4 as bitsandbytes stores them. Blocks run over the flattened tensor, across row ends. Value 2i is the high
// nibble of byte i. A value is level[code] * scale.
#pragma once

#include "core/formats/nested_scales.hpp"

namespace kernlet {

// What NF4 and FP4 share, which is all but the levels.
struct Table4 : FormatDefaults {
  static constexpr Rules kRules{.default_block = 64, .blocks = Blocks::kPowerOfTwo, .flags = kNested};
  static constexpr int kTableSize = 16;
  static constexpr int kCodeBits = 4;
  using Codes = RunCodes<kCodeBits>;

  static KL_PORTABLE bool is_flat(const Weights& /*w*/) { return true; }
  static KL_PORTABLE i64 cut_step(const Weights& w) {
    return w.block_columns << (w.has(kNested) ? nested::kGroupShift : 0);
  }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    if (role == kCodes) return {.bytes = divide_up<i64>(w.count, 2)};
    if (!w.has(kNested))
      return role == kScales ? PartLayout{.bytes = 4 * w.flat_blocks(), .alignment = 4} : PartLayout{};
    switch (role) {
      case kScales: return {.bytes = w.flat_blocks()};
      case kScaleScales: return {.bytes = 4 * divide_up<i64>(w.flat_blocks(), nested::kGroupSize), .alignment = 4};
      case kScaleTable: return {.bytes = i64{4} * nested::kTableSize, .alignment = 4, .shared = true};
      case kScaleOffset: return {.bytes = 4, .alignment = 4, .shared = true};
      default: return {};
    }
  }

  static KL_PORTABLE float level(const Weights& w, u32 code);

  static KL_PORTABLE constexpr int slot_of(int i) { return i ^ 1; }
  static KL_PORTABLE u32 code_at(const Weights& w, i64 index) {
    return (w.part<u8>(kCodes)[index >> 1] >> (index % 2 == 0 ? 4 : 0)) & 15U;
  }
  static KL_PORTABLE float scale_at(const Weights& w, i64 index) {
    return nested::block_scale(w, index >> w.block_shift);
  }

  struct Run {
    Codes codes;
    SplitScale scale;
    [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
      return rounded_product(table[codes.nibble(slot_of(i))], scale.at(i));
    }
  };

  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    const i64 index = w.index_of(row, column);
    const u8* from = w.part<u8>(kCodes) + (index >> 1);
    Codes codes = Codes::load(from, (length + 1) / 2);
    if (index % 2 != 0) codes = Codes::load(from + 1, length / 2).fields(4, 4).joined(codes.fields(0, 4), 4);
    return {codes, SplitScale::of(w, index, length, [&](i64 block) { return nested::block_scale(w, block); })};
  }

  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    return Scaling::by(scale_of_block(extremes.largest()));
  }
  // The run must start on a byte.
  static KL_PORTABLE void store_run(const Weights& w, i64 row, i64 column, int length, const Codes& codes) {
    codes.store(w.part<u8>(kCodes) + (w.index_of(row, column) >> 1), (length + 1) / 2);
  }

 protected:
  static KL_PORTABLE u32 count_below(const Levels& thresholds, float value) {
    u32 count = 0;
    for (const float threshold : thresholds.of) count += value > threshold ? 1 : 0;
    return count;
  }
};

struct Nf4 : Table4 {
  static constexpr int kId = 1;
  static constexpr const char* kName = "nf4";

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

  static KL_PORTABLE u32 blank_code(const Scaling& /*scaling*/) { return 7; }  // The code of 0.
  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    return count_below(thresholds(), rounded_product(value, scaling.factor));
  }
};

// bitsandbytes' FP4, which is not the E2M1 of MXFP4. Bit 3 is the sign.
struct Fp4 : Table4 {
  static constexpr int kId = 2;
  static constexpr const char* kName = "fp4";

  static KL_PORTABLE constexpr Levels levels() {
    return {{0.0F, 0x1.555556p-8F, 0x1.555556p-1F, 0x1.000000p+0F, 0x1.555556p-2F, 0x1.000000p-1F, 0x1.555556p-3F,
             0x1.000000p-2F, -0.0F, -0x1.555556p-8F, -0x1.555556p-1F, -0x1.000000p+0F, -0x1.555556p-2F, -0x1.000000p-1F,
             -0x1.555556p-3F, -0x1.000000p-2F}};
  }

  // The thresholds between magnitudes, rising. These are bitsandbytes' own: some are short decimals, not midpoints.
  static KL_PORTABLE constexpr Levels thresholds() {
    return {{0x1.555572p-9F, 0x1.600000p-4F, 0x1.aaaaaap-3F, 0x1.2aaaaap-2F, 0x1.aaaaacp-2F, 0x1.2aaaa0p-1F,
             0x1.aaaaaap-1F, 2, 2, 2, 2, 2, 2, 2, 2, 2}};
  }
  static constexpr u32 kSignBit = 8;
  static constexpr int kCodesByRank = 0x32547610;  // Nibble r is the code of the r-th smallest magnitude.
  static KL_PORTABLE u32 code_of_rank(u32 rank) { return (u32{kCodesByRank} >> (4 * rank)) & 7; }
  // A subnormal counts as zero.
  static KL_PORTABLE u32 sign_of(float normalized) { return normalized <= -0x1p-126F ? kSignBit : 0; }

  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    const float normalized = rounded_product(value, scaling.factor);
    const u32 rank = count_below(thresholds(), float_from_bits(magnitude_bits(normalized)));
    return code_of_rank(rank) + sign_of(normalized);
  }
};

KL_PORTABLE float Table4::level(const Weights& w, u32 code) {
  return w.format == Nf4::kId ? Nf4::levels().pick(code) : Fp4::levels().pick(code);
}

}  // namespace kernlet

namespace kernlet::recipe {
using nf4 = Nf4;
using fp4 = Fp4;
using table4 = Table4;  // Either of the two, told apart at run time.
}  // namespace kernlet::recipe
