// Batched products on the CUDA cores.
#pragma once

#include "plugins/addons/llm/kernels/team.cuh"

namespace kernlet::kernels {

// A team takes one row of w, and a few tokens.
namespace product_rows {

using Arguments = ProductArguments;

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Team<kTile>;
  const u32 token_tiles = divide_up<u32>(a.extent.inner, kProductTokens);
  const u32 row = Own::index() % a.extent.length;
  const u32 tile = Own::index() / a.extent.length;
  const u32 matrix = tile / token_tiles;
  Place at{matrix / a.extent.middle, matrix % a.extent.middle, tile % token_tiles * kProductTokens};
  const bool is_inside = matrix * a.extent.inner < a.extent.rows;
  const Row w = input_row<Format>(a.w, a.w_place(at, row));
  for (u32 i = 0; is_inside && i < kHeldQuads; ++i) prefetch_column(w, Own::member() * kQuad + i * Own::kStep, a.depth);
  ptx::griddep_launch_and_wait<Arch>();
  if (!is_inside) return;

  const auto load = [&](u32 first, Quad(&quads)[kHeldQuads]) { load_quads(w, first, Own::kStep, a.depth, quads); };
  Passes<kTile, decltype(load)> passes(a.depth, load);
#pragma unroll 1
  for (const u32 end = min(at.inner + kProductTokens, a.extent.inner); at.inner < end; ++at.inner) {
    float sum = Own::member() == 0 && a.bias.exists() ? a.bias[at][row] : 0;
    passes.for_each_part([&](u32 first, Quad(&quads)[kHeldQuads]) {
      update_with<Format, kTile>(a.x, at, first, a.depth, quads,
                                 [&](float weight, float x) { sum = fmaf(weight, x, sum); });
    });
    sum = Own::sum(sum);
    if (Own::member() == 0) a.y[at].set(row, sum);
  }
}

}  // namespace product_rows

// A block takes a square tile of y, and each thread 4 x 4 of it. Shared memory holds both operands transposed.
namespace product_tiles {

using Arguments = ProductArguments;

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr u32 kDepth = 16;
  constexpr u32 kQuads = kProductTile / kQuad;
  static_assert(kTile.threads() == kQuads * kQuads && kTile.threads() == kProductTile * kDepth / kQuad);
  __shared__ Quad tiles[2][kDepth][kQuads + 1];
  const u32 row_tiles = divide_up<u32>(a.extent.length, kProductTile);
  const u32 token_tiles = divide_up<u32>(a.extent.inner, kProductTile);
  const u32 matrix = blockIdx.x / row_tiles / token_tiles;
  const Place first{matrix / a.extent.middle, matrix % a.extent.middle,
                    blockIdx.x / row_tiles % token_tiles * kProductTile};
  const u32 first_row = blockIdx.x % row_tiles * kProductTile;
  ptx::griddep_wait<Arch>();

  // A thread fetches one quad of each operand, a step ahead. Rows past the end repeat the last.
  const u32 line = threadIdx.x / (kDepth / kQuad);
  const u32 own_column = threadIdx.x % (kDepth / kQuad) * kQuad;
  const Row rows[] = {a.x[{first.outer, first.middle, min(first.inner + line, a.extent.inner - 1)}],
                      a.w[a.w_place(first, min(first_row + line, a.extent.length - 1))]};
  Quad fetched[2];
  const auto fetch = [&](u32 column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) fetched[i] = column < a.depth ? load_quad(rows[i], column, a.depth) : Quad{};
  };

  Quad acc[kQuad] = {};
  fetch(own_column);
  for (u32 column = 0; column < a.depth; column += kDepth) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kQuad; ++i)
      tiles[i / kQuad][own_column + i % kQuad][line / kQuad].of[line % kQuad] = fetched[i / kQuad].of[i % kQuad];
    __syncthreads();
    fetch(column + kDepth + own_column);
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k) {
      const Quad x = tiles[0][k][threadIdx.x / kQuads];
      const Quad w = tiles[1][k][threadIdx.x % kQuads];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) acc[i] = quad_of([&](int j) { return fmaf(x.of[i], w.of[j], acc[i].of[j]); });
    }
  }

  const u32 row = first_row + threadIdx.x % kQuads * kQuad;
#pragma unroll
  for (u32 i = 0; i < kQuad; ++i) {
    const Place at{first.outer, first.middle, first.inner + threadIdx.x / kQuads * kQuad + i};
    if (at.inner >= a.extent.inner || row >= a.extent.length) break;
    const Quad bias = a.bias.exists() ? load_quad(a.bias[at], row, a.extent.length) : Quad{};
    store_quad<Arch>(a.y[at], row, a.extent.length, quad_of([&](int j) { return acc[i].of[j] + bias.of[j]; }));
  }
}

}  // namespace product_tiles
}  // namespace kernlet::kernels
