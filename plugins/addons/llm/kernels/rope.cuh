// RoPE, a head of a token for each warp. The heads of the queries, the keys and the values follow each other.
#pragma once

#include "plugins/addons/llm/kernels/team.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels::rope {

using Arguments = RopeArguments;

constexpr int kPairsAtOnce = 2;  // For each lane, so that a head of 128 is loaded in one go.
using Pairs = float2[kPairsAtOnce];

// Loads a lane's pairs from `first` on. Those past the end are 0.
__device__ __forceinline__ void load_pairs(const RopePart& part, const Row& row, u32 first, Pairs& pairs) {
  const auto load_with = [&](const auto& value) {
#pragma unroll
    for (u32 i = 0; i < kPairsAtOnce; ++i) {
      const Pairing::Columns columns = part.pairing.columns_of(first + i * kWarpSize);
      pairs[i] =
          first + i * kWarpSize < part.length / 2 ? float2{value(columns.first), value(columns.second)} : float2{};
    }
  };
  if (row.type == F32::kDtype) {
    load_with([&](u32 column) { return *reinterpret_cast<const float*>(row.data + column * row.stride); });
  } else {
    load_with([&](u32 column) { return load_value(row.data, row.stride, row.type, column); });
  }
}

// The hardware's sine is accurate only within a turn, so whole turns are taken off first, with 2 pi in two parts.
__device__ __forceinline__ float2 turned(const float2& pair, float angle, float magnitude) {
  const float turns = rintf(angle * 0.159154943F);
  angle = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
  const float cosine = __cosf(angle) * magnitude;
  const float sine = __sinf(angle) * magnitude;
  return {pair.x * cosine - pair.y * sine, pair.x * sine + pair.y * cosine};
}

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Team<kTile>;
  static_assert(kTile.team_warps == 1);
  const u32 token = Own::index() / a.heads;
  Place at{token / a.tokens, token % a.tokens, Own::index() % a.heads};
  int index = 0;
  while (at.inner >= a.parts[index].heads) at.inner -= a.parts[index++].heads;
  const RopePart& part = a.parts[index];
  const u32 count = part.length / 2;
  if (at.outer < a.batches) prefetch_column(part.weight[at], Own::member() * kQuad, part.length);
  ptx::griddep_launch_and_wait<Arch>();
  if (at.outer >= a.batches) return;

  // Load. A head that the warp cannot hold is read twice if it is normalized.
  const bool is_cached = part.rows.indices.exists();
  const Row positions = a.positions[at];
  ptx::prefetch_l1(positions.data);
  Pairs pairs;
  Pairs weights;
  load_pairs(part, part.from[at], Own::member(), pairs);
  if (part.weight.exists()) load_pairs(part, part.weight[at], Own::member(), weights);
  const i64 row = is_cached ? part.rows.at(at) : 0;
  if (row == RowIndices::kFaulty && at.inner + Own::member() == 0)
    report_fault(a.report, Report::kBadIndex, a.token_in_whole(at));
  if (row < 0) return;

  float factor = 1;
  if (part.weight.exists()) {
    float squares = 0;
    for (const float2& pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
#pragma unroll 1
    for (u32 pair = Own::member() + kPairsAtOnce * kWarpSize; pair < count; pair += kPairsAtOnce * kWarpSize) {
      Pairs later;
      load_pairs(part, part.from[at], pair, later);
      for (const float2& each : later) squares += each.x * each.x + each.y * each.y;
    }
    factor = rsqrtf(Own::sum(squares) / static_cast<float>(part.length) + a.epsilon);
  }

  // Turn and store.
  const Row to = part.to[is_cached ? Place{0, static_cast<u32>(row), at.inner} : at];
#pragma unroll 1
  for (u32 pair = Own::member(); pair < count; pair += kWarpSize) {
    const bool is_second = pair / kWarpSize % kPairsAtOnce != 0;
    if (!is_second && pair >= kWarpSize) {
      load_pairs(part, part.from[at], pair, pairs);
      if (part.weight.exists()) load_pairs(part, part.weight[at], pair, weights);
    }
    float2 values = is_second ? pairs[1] : pairs[0];
    if (part.weight.exists()) {
      const float2 weight = is_second ? weights[1] : weights[0];
      values = {values.x * factor * weight.x, values.y * factor * weight.y};
    }
    if (pair < part.pairing.turned)
      values = turned(values, a.rotation.angle_of(pair, positions, a.factors[at]), a.rotation.magnitude);
    const Pairing::Columns columns = part.pairing.columns_of(pair);
    store_float(to.data + columns.first * to.stride, to.type, 0, values.x);
    store_float(to.data + columns.second * to.stride, to.type, 0, values.y);
  }
}

}  // namespace kernlet::kernels::rope
