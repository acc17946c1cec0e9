// Elementwise functions, a quad for each thread. A thread reads its values before it writes them.
#pragma once

#include "plugins/addons/llm/kernels/quads.cuh"

namespace kernlet::kernels::map {

using Arguments = MapArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const u32 item = item_of_thread<kTile>();
  const u32 row = item / a.extent.quads();
  const u32 column = item % a.extent.quads() * kQuad;
  const Place at = a.extent.place_of(row);
  ptx::griddep_launch_and_wait<Arch>();
  if (row >= a.extent.rows) return;

  Quad x = a.x.exists() ? load_quad(a.x[at], column, a.extent.length) : Quad{};
  Quad b = a.b.exists() ? load_quad(a.b[at], column, a.extent.length) : Quad{};
  if (a.limit != 0) {
    x = quad_of([&](int i) { return lesser(x.of[i], a.limit); });
    b = quad_of([&](int i) { return greater(lesser(b.of[i], a.limit), -a.limit); });
  }
  if (a.function.kind != Function::kIdentity) x = quad_of([&](int i) { return evaluate(a.function, x.of[i]); });
  if (a.b.exists()) x = quad_of([&](int i) { return combine(a.combination, x.of[i], b.of[i]); });
  store_quad<Arch>(a.y[at], column, a.extent.length, x);
}

}  // namespace kernlet::kernels::map
