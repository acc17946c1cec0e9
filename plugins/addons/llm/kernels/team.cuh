// The threads that share a row: a warp, or the whole block. Each sum has a fixed order.
#pragma once

#include "plugins/addons/llm/kernels/quads.cuh"
#include "plugins/addons/llm/kernels/vocabulary.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <RowTile kTile>
struct Team {
  static constexpr u32 kThreads = kTile.team_threads();
  static constexpr u32 kStep = kThreads * kQuad;    // From one of a thread's quads to its next.
  static constexpr u32 kHeld = kStep * kHeldQuads;  // The columns that the team holds at once.

  static __device__ __forceinline__ u32 index() { return blockIdx.x * kTile.teams() + threadIdx.x / kThreads; }
  static __device__ __forceinline__ u32 member() { return threadIdx.x % kThreads; }

  // All threads of the team call these, and get the same result.
  static __device__ __forceinline__ float sum(float value) {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  static __device__ __forceinline__ float max(float value) {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }

 private:
  template <class Combine>
  static __device__ __forceinline__ float reduce(float value, const Combine& combine) {
    const auto over_lanes = [&](int lanes) {
#pragma unroll
      for (int distance = lanes / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ptx::kFullMask, value, distance));
    };
    over_lanes(kWarpSize);
    if constexpr (kTile.team_warps > 1) {
      __shared__ float of_warps[kTile.team_warps];
      __syncthreads();  // Every thread has read the result before.
      if (ptx::lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
      __syncthreads();
      value = of_warps[threadIdx.x % kTile.team_warps];
      over_lanes(kTile.team_warps);
    }
    return value;
  }
};

// A team's passes over a row. `load(first, quads)` gives a thread's quads from a column on. A row that the team can
// hold is loaded once, and a longer one in each pass.
template <RowTile kTile, class Load>
class Passes {
 public:
  using Held = Quad[kHeldQuads];

  __device__ __forceinline__ Passes(u32 length, const Load& load) : length_(length), load_(load) {}

  // Calls `visit(first, quads)`.
  template <class Visitor>
  __device__ __forceinline__ void for_each_part(const Visitor& visit) {
#pragma unroll 1
    for (u32 first = Team<kTile>::member() * kQuad; first < length_; first += Team<kTile>::kHeld) {
      if (!is_held_) load_(first, held_);
      visit(first, held_);
    }
    is_held_ = length_ <= Team<kTile>::kHeld;
  }

  // Calls `visit(value)` for each of the thread's values.
  template <class Visitor>
  __device__ __forceinline__ void for_each_value(const Visitor& visit) {
    for_each_part([&](u32 first, const Held& quads) {
#pragma unroll
      for (u32 i = 0; i < kHeldQuads * kQuad; ++i) {
        if (first + i / kQuad * Team<kTile>::kStep + i % kQuad < length_) visit(quads[i / kQuad].of[i % kQuad]);
      }
    });
  }

 private:
  u32 length_;
  const Load& load_;
  Held held_;
  bool is_held_ = false;
};

// Calls `update(value, other)` for each value of a thread's quads, with the row's value in the same column.
template <class Format, RowTile kTile, class Update>
__device__ __forceinline__ void update_with(const Array& array, const Place& at, u32 first, u32 length,
                                            Quad (&quads)[kHeldQuads], const Update& update) {
  if (!array.exists()) return;
  Quad others[kHeldQuads];
  load_quads(input_row<Format>(array, at), first, Team<kTile>::kStep, length, others);
#pragma unroll
  for (int i = 0; i < kHeldQuads * kQuad; ++i) update(quads[i / kQuad].of[i % kQuad], others[i / kQuad].of[i % kQuad]);
}

template <class Arch, class Format, RowTile kTile>
__device__ __forceinline__ void store_held(const Array& array, const Place& at, u32 first, u32 length,
                                           const Quad (&quads)[kHeldQuads]) {
  if (!array.exists()) return;
  const Row row = output_row<Format>(array, at);
#pragma unroll
  for (u32 i = 0; i < kHeldQuads; ++i) {
    if (const u32 column = first + i * Team<kTile>::kStep; column < length)
      store_quad<Arch>(row, column, length, quads[i]);
  }
}

}  // namespace kernlet::kernels
