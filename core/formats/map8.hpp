// bitsandbytes' blockwise 8-bit format. Blocks run over the flattened tensor. A value is table[code] * scale, and the
// table is one of the tensor's parts.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet {

struct Map8 : ByteCodes {
  static constexpr int kId = 3;
  static constexpr const char* kName = "map8";
  static constexpr Rules kRules{.default_block = 4096, .blocks = Blocks::kPowerOfTwo};
  static constexpr int kTableSize = 256;

  static KL_PORTABLE bool is_flat(const Weights& /*w*/) { return true; }
  static KL_PORTABLE i64 cut_step(const Weights& w) { return w.block_columns; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    switch (role) {
      case kCodes: return {.bytes = w.count};
      case kScales: return {.bytes = 4 * w.flat_blocks(), .alignment = 4};
      case kTable: return {.bytes = i64{4} * kTableSize, .alignment = 4, .shared = true};
      default: return {};
    }
  }

  struct Run {
    RunCodes<8> codes;
    SplitScale scale;
    [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
      return rounded_product(table[codes.byte(i)], scale.at(i));
    }
  };

  static KL_PORTABLE float level(const Weights& w, u32 code) { return w.part<float>(kTable)[code]; }
  static KL_PORTABLE Run fetch(const Weights& w, i64 row, i64 column, int length) {
    const auto scale_of = [&](i64 block) { return w.part<float>(kScales)[block]; };
    return {load_run(w, row, column, length), SplitScale::of(w, w.index_of(row, column), length, scale_of)};
  }

  static KL_PORTABLE Scaling scaling_for(const Weights& /*w*/, const Extremes& extremes) {
    return Scaling::by(scale_of_block(extremes.largest()));
  }
  static KL_PORTABLE u32 encode(const Scaling& scaling, const float* table, float value) {
    return nearest(table, rounded_product(value, scaling.factor));
  }

  // The midpoint between entry `upper` and the one before it.
  static KL_PORTABLE float boundary(const float* table, int upper) {
    return rounded_sum(table[upper - 1], table[upper]) * 0.5F;
  }

  // The code of the nearest entry, by binary search. A tie takes the even code.
  static KL_PORTABLE u32 nearest(const float* table, float value) {
    int code = 0;
    for (int step = kTableSize / 2; step > 0; step /= 2) {
      const float edge = boundary(table, code + step);
      code += (step > 1 ? value >= edge : value > edge) ? step : 0;
    }
    return code;
  }

  // Whether an entry of a table to encode with lies from -1 to 1, and no lower than the one before.
  static KL_PORTABLE bool is_in_order(const float* table, int code) {
    return magnitude_bits(table[code]) <= bits_of(1.0F) && (code == 0 || !(table[code] < table[code - 1]));
  }

  // The signed "dynamic" map, ascending: 127 negatives, 0, 127 positives, 1. Decade d of 7 holds 2^d cell centres.
  static KL_PORTABLE float dynamic_level(int code) {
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

 private:
  // Edge `index` of [0.1, 1] cut into `cells`, measured from the nearer end. The doubles are exact, so it rounds once.
  static KL_PORTABLE float cell_edge(int index, int cells) {
    const double width = rounded_sum(1.0F, -0.1F) / static_cast<float>(cells);
    return static_cast<float>(index < (cells + 1) / 2 ? width * index + 0.1F : 1.0 - width * (cells - index));
  }
};

}  // namespace kernlet

namespace kernlet::recipe {
using map8 = Map8;
}  // namespace kernlet::recipe
