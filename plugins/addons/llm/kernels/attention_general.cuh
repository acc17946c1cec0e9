// Attention on the CUDA cores, for any type, stride and width. For each tile of keys, a thread first scores one key
// against all the rows, and then weighs one quad of the values of some of the keys.
#pragma once

#include "plugins/addons/llm/kernels/attention_output.cuh"
#include "plugins/addons/llm/kernels/team.cuh"

namespace kernlet::kernels::attention_general {

using Arguments = AttentionArguments;

template <int kKeys>
struct Shared {
  union {
    Quad q[kGeneralRows][Arguments::kMostKeyWidth / kQuad];
    Quad outputs[kGeneralRows][kKeys];  // Each thread's, in the epilogue.
  };
  float weights[kGeneralRows][kKeys];  // First the scores.
  float kept[kGeneralRows];            // The share of a row's earlier weights that its new highest score leaves.
  Total totals[kGeneralRows];
  bool is_live[kKeys];
};

// Gives whether the mask lets the key through to any row.
template <int kKeys>
__device__ __forceinline__ bool score_key(const Arguments& a, const AttentionWork& work, u32 key,
                                          Shared<kKeys>& shared) {
  float masks[kGeneralRows];
  bool is_live = false;
#pragma unroll
  for (u32 row = 0; row < kGeneralRows; ++row) {
    const Row mask = a.mask[work.place_of(a, row)];
    masks[row] = key >= a.keys ? minus_infinity() : 0;
    if (key < a.keys && a.mask.exists())
      masks[row] = reinterpret_cast<const F16*>(mask.data + key * mask.stride)->widen();
    is_live = is_live || masks[row] != minus_infinity();
  }

  float products[kGeneralRows] = {};
  const Row k = a.k[{work.batch, work.kv_head, key}];
#pragma unroll 1
  for (u32 column = 0; is_live && column < a.key_width; column += kQuad) {
    const Quad own = load_quad(k, column, a.key_width);
#pragma unroll
    for (int row = 0; row < kGeneralRows; ++row) {
      const Quad q = shared.q[row][column / kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) products[row] = fmaf(q.of[i], own.of[i], products[row]);
    }
  }
#pragma unroll
  for (u32 row = 0; row < kGeneralRows; ++row) {
    float score = products[row] * a.scale;
    if (a.softcap != 0) score = a.softcap * evaluate({Function::kTanh, 0, 0}, score / a.softcap);
    const float mask = masks[row] * a.alibi.slope(work.place_of(a, row).middle);
    shared.weights[row][threadIdx.x] = masks[row] == minus_infinity() ? masks[row] : (score + mask) * kLog2E;
  }
  return shared.is_live[threadIdx.x] = is_live;
}

// A warp turns a row's scores into weights.
template <int kKeys>
__device__ __forceinline__ void weigh_row(u32 row, Shared<kKeys>& shared) {
  using Warp = Team<recipe::w4>;
  const Total before = shared.totals[row];
  float highest = before.highest;
  for (u32 key = Warp::member(); key < kKeys; key += kWarpSize) highest = fmaxf(highest, shared.weights[row][key]);
  highest = Warp::max(highest);
  float sum = 0;
  for (u32 key = Warp::member(); key < kKeys; key += kWarpSize)
    sum += shared.weights[row][key] = ptx::ex2_approx(shared.weights[row][key] - base_of(highest));
  sum = Warp::sum(sum);
  __syncwarp();
  if (Warp::member() != 0) return;
  shared.kept[row] = ptx::ex2_approx(before.highest - base_of(highest));
  shared.totals[row] = {highest, before.sum * shared.kept[row] + sum};
}

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr u32 kKeys = kTile.threads();
  static_assert(kKeys * kQuad >= Arguments::kMostValueWidth);
  __shared__ Shared<kKeys> shared;
  const AttentionWork work(a, kGeneralRows);
  // The threads that have the same quad of the values share the keys.
  const u32 quads = a.value_quads();
  const u32 sharers = kKeys / quads;
  const u32 sharer = threadIdx.x / quads;
  const u32 column = threadIdx.x % quads * kQuad;
  ptx::griddep_wait<Arch>();

#pragma unroll 1
  for (u32 row = 0; row < kGeneralRows; ++row) {
    for (u32 i = threadIdx.x * kQuad; i < a.key_width; i += kKeys * kQuad)
      shared.q[row][i / kQuad] = load_quad(a.q[work.place_of(a, row)], i, a.key_width);
  }
  if (threadIdx.x < kGeneralRows) shared.totals[threadIdx.x] = {minus_infinity(), 0};

  Quad acc[kGeneralRows] = {};
#pragma unroll 1
  for (u32 first = work.split * kKeys; first < a.keys; first += a.splits * kKeys) {
    __syncthreads();
    if (__syncthreads_or(score_key(a, work, first + threadIdx.x, shared) ? 1 : 0) == 0) continue;
    for (u32 row = threadIdx.x / kWarpSize; row < kGeneralRows; row += kTile.warps) weigh_row(row, shared);
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kGeneralRows; ++row)
      acc[row] = quad_of([&](int i) { return acc[row].of[i] * shared.kept[row]; });
#pragma unroll 1
    for (u32 key = sharer; sharer < sharers && key < kKeys; key += sharers) {
      if (!shared.is_live[key]) continue;
      const Quad v = load_quad(a.v[{work.batch, work.kv_head, first + key}], column, a.value_width);
#pragma unroll
      for (int row = 0; row < kGeneralRows; ++row)
        acc[row] = quad_of([&](int i) { return fmaf(shared.weights[row][key], v.of[i], acc[row].of[i]); });
    }
  }

  __syncthreads();
#pragma unroll
  for (int row = 0; row < kGeneralRows; ++row) shared.outputs[row][threadIdx.x] = acc[row];
  __syncthreads();
#pragma unroll 1
  for (u32 item = threadIdx.x; item < min(a.rows - work.first_row, u32{kGeneralRows}) * quads; item += kKeys) {
    Attended own{shared.totals[item / quads]};
    for (u32 each = 0; each < sharers; ++each) {
      const Quad part = shared.outputs[item / quads][each * quads + item % quads];
      own.values = quad_of([&](int i) { return own.values.of[i] + part.of[i]; });
    }
    own.finish<Arch>(a, work, item / quads, item % quads * kQuad);
  }
}

}  // namespace kernlet::kernels::attention_general
