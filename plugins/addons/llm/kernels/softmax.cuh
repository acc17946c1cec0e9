// Softmax, a row for each team, in three passes: the highest score, the sum, and the outputs.
#pragma once

#include "plugins/addons/llm/kernels/team.cuh"

namespace kernlet::kernels::softmax {

using Arguments = SoftmaxArguments;

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Team<kTile>;
  const u32 length = a.extent.length;
  const Place at = a.extent.place_of(Own::index());
  const float slope = a.alibi.slope(a.first_head + at.middle);
  ptx::griddep_launch_and_wait<Arch>();
  if (Own::index() >= a.extent.rows) return;

  const auto load = [&](u32 first, Quad(&quads)[kHeldQuads]) {
    load_quads(input_row<Format>(a.x, at), first, Own::kStep, length, quads);
#pragma unroll
    for (Quad& quad : quads) quad = quad_of([&](int i) { return quad.of[i] * a.scale; });
    update_with<Format, kTile>(a.mask, at, first, length, quads,
                               [&](float& score, float mask) { score += slope * mask; });
  };
  Passes<kTile, decltype(load)> passes(length, load);

  const float sink = a.sinks.exists() ? a.sinks[at][0] : minus_infinity();
  float highest = sink;
  passes.for_each_value([&](float score) { highest = fmaxf(highest, score); });
  highest = Own::max(highest);
  if (highest == minus_infinity()) highest = 0;
  const auto weight_of = [&](float score) { return ptx::ex2_approx((score - highest) * kLog2E); };

  float sum = 0;
  passes.for_each_value([&](float score) { sum += weight_of(score); });
  sum = Own::sum(sum) + weight_of(sink);

  const float factor = sum == 0 ? 0 : 1 / sum;
  passes.for_each_part([&](u32 first, const Quad(&scores)[kHeldQuads]) {
    Quad y[kHeldQuads];
#pragma unroll
    for (int i = 0; i < kHeldQuads; ++i) y[i] = quad_of([&](int j) { return weight_of(scores[i].of[j]) * factor; });
    store_held<Arch, Format, kTile>(a.y, at, first, length, y);
  });
}

}  // namespace kernlet::kernels::softmax
