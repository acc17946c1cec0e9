// The gated delta rule, token by token. The rows of a state are independent, and eight lanes keep each in registers.
#pragma once

#include "plugins/addons/llm/kernels/team.cuh"

namespace kernlet::kernels::delta_net {

using Arguments = DeltaNetArguments;

template <int kCount>
__device__ __forceinline__ float dot_over_row(const Quad (&a)[kCount], const Quad (&b)[kCount]) {
  Quad sums{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums = quad_of([&](int j) { return fmaf(a[i].of[j], b[i].of[j], sums.of[j]); });
  float sum = (sums.of[0] + sums.of[1]) + (sums.of[2] + sums.of[3]);
#pragma unroll
  for (int distance = 1; distance < kStateRowLanes; distance *= 2)
    sum += __shfl_xor_sync(ptx::kFullMask, sum, distance);
  return sum;
}

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr u32 kStep = kStateRowLanes * kQuad;
  constexpr int kQuads = kTile.columns / kStep;
  constexpr u32 kBlockRows = kTile.threads() / kStateRowLanes;
  const u32 row_blocks = divide_up(a.value_width, kBlockRows);
  const u32 batch = blockIdx.x / row_blocks / a.heads;
  const u32 head = blockIdx.x / row_blocks % a.heads;
  const u32 key_head = head % a.key_heads;
  // Lanes past the last row repeat it, since they take part in the shuffles, and store nothing.
  const u32 own_row = blockIdx.x % row_blocks * kBlockRows + threadIdx.x / kStateRowLanes;
  const u32 row = min(own_row, a.value_width - 1);
  const u32 first = threadIdx.x % kStateRowLanes * kQuad;
  const auto state_row = [&](const Array& states, u32 snapshot) {
    Row whole = states[{batch, snapshot, head}];
    return Row{whole.data + i64{row} * a.width * whole.stride, whole.stride, whole.type,
               whole.in_quads && a.width % kQuad == 0};
  };
  const auto value_at = [](const Row& values, u32 column) {
    return reinterpret_cast<float*>(values.data + column * values.stride);
  };
  ptx::griddep_wait<Arch>();

  Quad state[kQuads];
  load_quads(state_row(a.state, 0), first, kStep, own_row == row ? a.width : 0, state);
#pragma unroll 1
  for (u32 token = 0; token < a.tokens; ++token) {
    const Place at{batch, token, head};
    Quad k[kQuads];
    Quad q[kQuads];
    load_quads(a.k[{batch, token, key_head}], first, kStep, a.width, k);
    load_quads(a.q[{batch, token, key_head}], first, kStep, a.width, q);
    const float v = *value_at(a.v[at], row);
    const float beta = *value_at(a.beta[at], 0);
    if (const u32 later = token + 2; later < a.tokens) {
      const u32 column = min(ptx::lane_index() % kStateRowLanes * kStep, a.width - 1);
      ptx::prefetch_l1(value_at(a.k[{batch, later, key_head}], column));
      ptx::prefetch_l1(value_at(a.q[{batch, later, key_head}], column));
      ptx::prefetch_l1(value_at(a.v[{batch, later, head}], row));
      ptx::prefetch_l1(value_at(a.g[{batch, later, head}], a.gates_columns ? column : 0));
      ptx::prefetch_l1(value_at(a.beta[{batch, later, head}], 0));
    }

    if (a.gates_columns) {
      Quad g[kQuads];
      load_quads(a.g[at], first, kStep, a.width, g);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) state[i] = quad_of([&](int j) { return state[i].of[j] * expf(g[i].of[j]); });
    } else {
      const float decay = expf(*value_at(a.g[at], 0));
#pragma unroll
      for (Quad& quad : state) quad = quad_of([&](int j) { return quad.of[j] * decay; });
    }
    const float delta = (v - dot_over_row(state, k)) * beta;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) state[i] = quad_of([&](int j) { return fmaf(delta, k[i].of[j], state[i].of[j]); });
    const float y = dot_over_row(state, q) * a.scale;

    if (own_row != row) continue;
    if (first == 0) *value_at(a.y[at], row) = y;
    if (const u32 back = a.tokens - 1 - token; back < a.snapshots) {
#pragma unroll
      for (u32 i = 0; i < kQuads; ++i) {
        if (first + i * kStep < a.width)
          store_quad<Arch>(state_row(a.new_states, back), first + i * kStep, a.width, state[i]);
      }
    }
  }
}

}  // namespace kernlet::kernels::delta_net
