// FP8 in row-major order, with a scale for each block of rows and columns: an f32, or in MXFP8 an E8M0.
// A value is code * scale.
#pragma once

#include "core/formats/format.hpp"
#include "core/formats/minifloat.hpp"

namespace kernlet {

template <class Number>
struct Fp8 : ByteCodes {
  static constexpr Rules kRules{.default_block = kWhole, .blocks = Blocks::kRuns, .default_block_rows = 1};
  static constexpr int kTableSize = 256;

  static KL_PORTABLE bool is_flat(const Weights& w) { return w.one_scale; }
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.one_scale ? kRunLength : w.block_rows * w.columns; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    if (role != kScales) return {.bytes = role == kCodes ? w.count : 0};
    return {.bytes = 4 * divide_up(w.rows, w.block_rows) * w.blocks_per_row, .alignment = 4, .shared = w.one_scale};
  }

  static KL_PORTABLE i64 block_of(const Weights& w, i64 row, i64 column) {
    return w.one_scale ? 0 : row / w.block_rows * w.blocks_per_row + column / w.block_columns;
  }

  struct Run {
    RunCodes<8> codes;
    float scale;
    [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
      return rounded_product(table[codes.byte(i)], scale);
    }
  };

  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return Number::decode(code); }
  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    return {load_run(w, row, column, length), w.part<float>(kScales)[block_of(w, row, column)]};
  }

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p127F; }
  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    const float scale = rounded_quotient(float_from_bits(extremes.largest()), Number::largest());
    return Scaling::by(scale_of_block(magnitude_bits(scale)));
  }
  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    return Number::encode(rounded_product(value, scaling.factor));
  }
};

struct Fp8E4m3 : Fp8<E4m3> {
  static constexpr int kId = 7;
  static constexpr const char* kName = "fp8_e4m3";
};

struct Fp8E5m2 : Fp8<E5m2> {
  static constexpr int kId = 8;
  static constexpr const char* kName = "fp8_e5m2";
};

// The Open Compute Project's MXFP8 has the default blocks. DeepSeek's checkpoints have larger ones.
struct Mxfp8 : Fp8<E4m3> {
  static constexpr int kId = 11;
  static constexpr const char* kName = "mxfp8";
  static constexpr Rules kRules{.default_block = kRunLength, .blocks = Blocks::kRuns, .default_block_rows = 1};

  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    const PartLayout of_floats = Fp8::layout(w, role);
    return role == kScales ? PartLayout{.bytes = of_floats.bytes / 4, .shared = of_floats.shared} : of_floats;
  }
  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    return {load_run(w, row, column, length), E8m0::decode(w.part<u8>(kScales)[block_of(w, row, column)])};
  }

  // The lowest scale at which no value saturates. At the top of f16 they do saturate, since one could round out of it.
  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    const u32 largest = extremes.largest();
    if (largest >= kInfinityBits) return Scaling::by(float_from_bits(kNanBits));
    constexpr u32 kMantissa = kSmallestNormalBits - 1;
    const bool rounds_out = extremes.exceed(0x1.fp15F - 1) && !extremes.exceed(kLargestHalf);
    const bool would_saturate = (largest & kMantissa) > (bits_of(E4m3::largest()) & kMantissa) && !rounds_out;
    constexpr u32 kTopExponent = 8;  // E4M3's.
    return Scaling::by(E8m0::decode(greater((largest >> 23) + (would_saturate ? 1 : 0), kTopExponent) - kTopExponent));
  }
  static KL_PORTABLE void store_scaling(const Weights& w, i64 block, const Scaling& scaling) {
    w.part<u8>(kScales)[block] = E8m0::encode(scaling.scale);
  }
};

}  // namespace kernlet

namespace kernlet::recipe {
using fp8_e4m3 = Fp8E4m3;
using fp8_e5m2 = Fp8E5m2;
using mxfp8 = Mxfp8;
}  // namespace kernlet::recipe
