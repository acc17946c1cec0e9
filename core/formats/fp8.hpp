// FP8 in row-major order, with an f32 scale for each block of rows and columns. A value is code * scale.
#pragma once

#include "core/formats/format.hpp"
#include "core/formats/minifloat.hpp"

namespace kernlet {

template <class Number>
struct Fp8 : ByteCodes {
  static constexpr Rules kRules{.default_block = kWhole, .blocks = Blocks::kRuns, .has_block_rows = true};
  static constexpr int kTableSize = 256;

  static KL_PORTABLE bool is_flat(const Weights& w) { return w.one_scale; }
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.one_scale ? kRunLength : w.block_rows * w.columns; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    if (role != kScales) return {.bytes = role == kCodes ? w.count : 0};
    return {.bytes = 4 * divide_up(w.rows, w.block_rows) * w.blocks_per_row, .alignment = 4, .shared = w.one_scale};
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
    const i64 block = w.one_scale ? 0 : row / w.block_rows * w.blocks_per_row + column / w.block_columns;
    return {load_run(w, row, column, length), w.part<float>(kScales)[block]};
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

}  // namespace kernlet

namespace kernlet::recipe {
using fp8_e4m3 = Fp8E4m3;
using fp8_e5m2 = Fp8E5m2;
}  // namespace kernlet::recipe
