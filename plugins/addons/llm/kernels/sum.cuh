// The sum of each row, by a team.
#pragma once

#include "plugins/addons/llm/kernels/team.cuh"

namespace kernlet::kernels::sum {

using Arguments = SumArguments;

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Team<kTile>;
  const Place at = a.extent.place_of(Own::index());
  ptx::griddep_launch_and_wait<Arch>();
  if (Own::index() >= a.extent.rows) return;
  float sum = 0;
  for (u32 column = Own::member() * kQuad; column < a.extent.length; column += Own::kStep) {
    const Quad x = load_quad(a.x[at], column, a.extent.length);
    sum += (x.of[0] + x.of[1]) + (x.of[2] + x.of[3]);
  }
  sum = Own::sum(sum);
  if (Own::member() == 0) a.y[at].set(0, sum);
}

}  // namespace kernlet::kernels::sum
