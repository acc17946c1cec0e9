// The Open Compute Project's MXFP4, as safetensors checkpoints store it. Value 2i is the low nibble of byte i. Each 32
// share an E8M0 scale.
#pragma once

#include "core/formats/minifloat.hpp"
#include "core/formats/runs.hpp"

namespace kernlet {

struct Mxfp4 : FormatDefaults {
  static constexpr int kId = 9;
  static constexpr const char* kName = "mxfp4";
  static constexpr Rules kRules{.default_block = kRunLength, .column_multiple = kRunLength};
  static constexpr int kTableSize = 16;
  static constexpr int kCodeBits = 4;
  static constexpr int kRunBytes = kRunLength / 2;

  static KL_PORTABLE bool is_flat(const Weights& /*w*/) { return true; }
  static KL_PORTABLE i64 cut_step(const Weights& /*w*/) { return kRunLength; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    if (role == kScales) return {.bytes = w.flat_blocks()};
    return {.bytes = role == kCodes ? w.count / 2 : 0};
  }

  using Run = TableRun<1>;
  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return E2m1::decode(code); }
  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int /*length*/) {
    const i64 index = w.index_of(row, column);
    const float scale = E8m0::decode(w.part<u8>(kScales)[index / kRunLength]);
    return {RunCodes<4>::load(w.part<u8>(kCodes) + (index >> 1), kRunBytes), {scale, scale}};
  }

  // The largest magnitude lands in [4, 8), and saturates at 6.
  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    const u32 exponent = extremes.largest() >> 23;
    return Scaling::by(E8m0::decode(exponent == 255 ? exponent : greater(exponent, 2U) - 2));
  }
  static KL_PORTABLE void store_scaling(const Weights& w, i64 block, const Scaling& scaling) {
    w.part<u8>(kScales)[block] = E8m0::encode(scaling.scale);
  }
  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* /*table*/, float value) {
    return E2m1::encode(rounded_product(value, scaling.factor));
  }
  static KL_PORTABLE void store_run(const Weights& w, i64 row, i64 column, int /*length*/, const RunCodes<4>& codes) {
    codes.store(w.part<u8>(kCodes) + (w.index_of(row, column) >> 1), kRunBytes);
  }
};

}  // namespace kernlet

namespace kernlet::recipe {
using mxfp4 = Mxfp4;
}  // namespace kernlet::recipe
