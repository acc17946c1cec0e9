// The mainloop of matmul_tiles: how a consumer warp accumulates one tile. This file has the common part and the
// mainloop for f16 and bf16 weights, and the mainloop_*.cuh files specialize it. Every Mainloop has
//   prefetch(tile)  starts the loads that do not pass through a pipeline
//   run(acc)        adds the warp's steps of that tile to its accumulators
//
// Hazard: an mbarrier arrival may overtake a load from shared memory. So a consumer releases a stage only after it has
// used what it read there.
#pragma once

#include "plugin-sm90/matmul/scheduler.cuh"
#include "plugin-sm90/ptx/wgmma.cuh"

namespace kernlet::kernels::matmul_tiles {

// One wgmma takes 32 bytes of K, which a descriptor counts as two 16-byte chunks.
constexpr int kWgmmaChunks = 2;
constexpr int kWgmmasPerKTile = kKTileBytes / 16 / kWgmmaChunks;

template <class W, class X, MatmulTile kTile>
class MainloopBase {
 public:
  using Shared = TilesShared<W, X, kTile>;
  using Accumulators = float[kTile.tokens / 2];  // A warp's 16 rows by all tokens, over 32 lanes.

  __device__ __forceinline__ MainloopBase(const Arguments& args, Shared& shared, int warp)
      : args_(args.matmul),
        shared_(shared),
        slice_(warp * kMmaRows / kTile.rows),
        row_(warp * kMmaRows % kTile.rows),
        steps_(args),
        first_descriptor_(ptx::wgmma_descriptor_128b(shared.buffers.stages[slice_])),
        lane_releases_(ptx::lane_index() < (args.multicast_x ? 2 : 1) ? 1 : 0),
        empty_barriers_(ptx::mapa(shared.small.main[slice_].empty,
                                  args.multicast_x ? ptx::lane_index() % 2 : ptx::cluster_ctarank())) {
    ptx::keep_in_register(lane_releases_);
  }

  __device__ __forceinline__ void prefetch(const WorkTile& tile) { is_short_ = tile.tokens <= kShortTileTokens; }

 protected:
  // Calls `run` with the accumulators, or for a tile of few tokens with only those tokens'.
  template <class Accumulator, class Run>
  __device__ __forceinline__ void with_own_tokens(Accumulator (&acc)[kTile.tokens / 2], const Run& run) const {
    if constexpr (has_short_mainloop(kTile)) {
      if (is_short_) return run(reinterpret_cast<Accumulator(&)[kShortTileTokens / 2]>(acc));
    }
    run(acc);
  }

  // A row of the current stage, as an address or as a wgmma descriptor. The tokens come first, and then the weights.
  [[nodiscard]] __device__ __forceinline__ const u8* stage_row(int row) const {
    return shared_.buffers.stages[slice_][state_.stage].rows[row];
  }
  [[nodiscard]] __device__ __forceinline__ u64 descriptor(int row) const {
    return ptx::advance_descriptor(first_descriptor_,
                                   state_.stage * int{sizeof(typename Shared::Stage) / 16} + row * (kKTileBytes / 16));
  }

  __device__ __forceinline__ void consumer_wait() const { state_.consumer_wait(shared_.small.main[slice_]); }

  // One lane arrives at each block that loads into the stage: this block, or with multicast both.
  __device__ __forceinline__ void consumer_release(int stage) const {
    if (lane_releases_ != 0) ptx::mbarrier_arrive_cluster(empty_barriers_ + stage * sizeof(u64));
  }

  // Issues and commits the wgmmas of the current stage's weights with its tokens from `token` on.
  template <class Accumulator, int kCount>
  __device__ __forceinline__ void issue_k_tile(Accumulator (&acc)[kCount], int token, bool accumulates) const {
    const u64 w = descriptor(kTile.tokens + row_ / kWgmmaRows * kWgmmaRows);
    const u64 x = descriptor(token);
    // Transposed weights have a row of the stage for each column of K, and a wgmma takes 16 of those.
    constexpr int kWeightChunks = kIsSame<W, Transposed> ? 16 * (kKTileBytes / 16) : kWgmmaChunks;
    ptx::fence_operand(acc);
    ptx::wgmma_fence();
    if constexpr (kIsSame<X, SplitF32>) {
#pragma unroll
      for (int i = 0; i < X::kMmas; ++i) {
        ptx::wgmma<W, F16>(acc, ptx::advance_descriptor(w, X::w_chunk(i)), ptx::advance_descriptor(x, X::x_chunk(i)),
                           accumulates || i > 0);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWgmmasPerKTile; ++i) {
        ptx::wgmma<W, X>(acc, ptx::advance_descriptor(w, kWeightChunks * i),
                         ptx::advance_descriptor(x, kWgmmaChunks * i), accumulates || i > 0);
      }
    }
    ptx::wgmma_commit_group();
  }

  // One stage's wgmmas stay in flight while the warp waits for the next, so each stage is released a step late.
  template <class Accumulator, int kCount>
  __device__ __forceinline__ void accumulate_all_k_tiles(Accumulator (&acc)[kCount]) {
    if (steps_.first >= steps_.end) return;
    int previous_stage = 0;
#pragma unroll 1
    for (int step = steps_.first;; state_.advance()) {
      consumer_wait();
      issue_k_tile(acc, 0, true);
      ptx::wgmma_wait_group<1>(acc);
      if (step > steps_.first) consumer_release(previous_stage);
      previous_stage = state_.stage;
      if (++step == steps_.end) break;
    }
    ptx::wgmma_wait_group<0>(acc);
    consumer_release(previous_stage);
    state_.advance();
  }

  const MatmulArguments& args_;
  Shared& shared_;
  int slice_;
  int row_;  // The warp's first row in the tile.
  StepRange steps_;
  u64 first_descriptor_;
  u32 lane_releases_;
  u32 empty_barriers_;  // Their address in the block that this lane releases to.
  PipelineState<Shared::kStages> state_;
  bool is_short_ = false;
};

// The weights have x's type, so wgmma reads both operands from shared memory.
template <class Arch, class W, class X, MatmulTile kTile>
class Mainloop : public MainloopBase<W, X, kTile> {
  using Base = MainloopBase<W, X, kTile>;

 public:
  using Base::Base;
  __device__ __forceinline__ void run(typename Base::Accumulators& acc) {
    this->with_own_tokens(acc, [&](auto& own) { this->accumulate_all_k_tiles(own); });
  }
};

}  // namespace kernlet::kernels::matmul_tiles
