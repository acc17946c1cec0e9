// The second half of decoding: from unpacked runs to f32, with the roundings of each format's own `at`.
#pragma once

#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V>
struct ExpandKernel {
  using Rule = UnpackedRuns::Rule;
  using Floats = typename V::Floats;

  template <Rule kRule>
  static void expand_by(const UnpackedRuns& runs, int run_count, const float* table, float* out) {
    const typename V::Table sixteen = V::table_of(table);
    for (i64 half = 0; half < i64{2} * run_count; ++half) {
      const float scale = runs.scales[half];
      KL_EACH
      for (int lane = 0; lane < UnpackedRuns::kHalf; lane += V::kLanes) {
        const i64 at = half * UnpackedRuns::kHalf + lane;
        const typename V::Ints codes = V::load_bytes(runs.codes + at);
        Floats values = Conversions<V>::floats_of(codes);
        if constexpr (kRule == Rule::kCentred) values = (values - runs.offsets[half]) * scale;
        if constexpr (kRule == Rule::kOffset) values = values * scale + runs.offsets[half];
        if constexpr (kRule == Rule::kInt8) values = (values - 128.0F) * scale * (1 / RowInt8::kLargestCode);
        if constexpr (kRule == Rule::kOf16) values = V::look_up(sixteen, codes) * scale;
        if constexpr (kRule == Rule::kOf256) values = V::gather(table, codes) * scale;
        store_vector(out + at, values);
      }
    }
  }

  static void expand(const UnpackedRuns& runs, int run_count, const float* table, float* out) {
    switch (runs.rule) {
      case Rule::kCentred: return expand_by<Rule::kCentred>(runs, run_count, table, out);
      case Rule::kOffset: return expand_by<Rule::kOffset>(runs, run_count, table, out);
      case Rule::kInt8: return expand_by<Rule::kInt8>(runs, run_count, table, out);
      case Rule::kOf16: return expand_by<Rule::kOf16>(runs, run_count, table, out);
      case Rule::kOf256: return expand_by<Rule::kOf256>(runs, run_count, table, out);
    }
  }
};

}  // namespace kernlet::cpu
