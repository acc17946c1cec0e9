// The mainloop of matmul_tiles for two 8-bit or split operands, whose scales come through the side pipeline.
//
// int8 accumulates in int32 over all of K, unless that could overflow. The tensor cores truncate sums of floats, and
// those of FP8 early, so after every k-tile the partial sums are promoted: added to f32 accumulators on the CUDA cores.
#pragma once

#include "plugin-sm90/matmul/mainloop.cuh"

namespace kernlet::kernels::matmul_tiles {

template <class Arch, class W, class X, MatmulTile kTile>
  requires OperandKinds<W, X>::kStagesScales
class Mainloop<Arch, W, X, kTile> : public MainloopBase<W, X, kTile> {
  using Base = MainloopBase<W, X, kTile>;
  // Beside the accumulators, the registers hold partial sums for this many tokens.
  static constexpr int kPartialTokens = lesser(kTile.tokens, 128);

 public:
  using Base::Base;

  __device__ __forceinline__ void run(typename Base::Accumulators& acc) {
    if (this->steps_.first >= this->steps_.end) return;
    if constexpr (kIsSame<W, RowInt8>) {
      u32 integers[kTile.tokens / 2];
      ptx::zero_accumulators(integers);
      this->accumulate_all_k_tiles(integers);
      wait_for_scales();
      for_each_scale<kTile.tokens>(0, [&](int i, float scale) { acc[i] = to_float(integers[i]) * scale; });
      release_scales();
    } else if constexpr (kIsSame<W, LongInt8>) {
      run_with_promotion<u32>(acc);
    } else {
      run_with_promotion<float>(acc);
    }
  }

 private:
  static __device__ __forceinline__ float to_float(u32 sum) { return static_cast<float>(static_cast<int>(sum)); }
  static __device__ __forceinline__ float to_float(float sum) {
    return kIsSame<X, SplitF32> ? sum * SplitF32::kUnitOfProduct : sum;
  }

  template <class Partial>
  __device__ __forceinline__ void run_with_promotion(typename Base::Accumulators& acc) {
    Partial partial[kPartialTokens / 2];
    ptx::zero_accumulators(partial);
#pragma unroll 1
    for (int step = this->steps_.first; step < this->steps_.end; ++step, this->state_.advance()) {
      this->consumer_wait();
#pragma unroll
      for (int token = 0; token < kTile.tokens; token += kPartialTokens) {
        // Multiply one k-tile.
        this->issue_k_tile(partial, token, false);
        if (token == 0 && this->args_.scale_per_k_tile) wait_for_scales();
        ptx::wgmma_wait_group<0>(partial);
        if (token + kPartialTokens == kTile.tokens) this->consumer_release(this->state_.stage);

        // Promote, with this k-tile's scales if it has its own.
        const auto add_scaled = [&](int i, float scale) { acc[token / 2 + i] += to_float(partial[i]) * scale; };
        if (this->args_.slab_has_one_scale) {
          for_each_scale<kPartialTokens, 0>(token, add_scaled);
        } else if (this->args_.scale_per_k_tile) {
          for_each_scale<kPartialTokens>(token, add_scaled);
        } else {
#pragma unroll
          for (int i = 0; i < kPartialTokens / 2; ++i) acc[token / 2 + i] += to_float(partial[i]);
        }
      }
      if (this->args_.scale_per_k_tile) release_scales();
    }

    // Scales that hold for all of K are applied once.
    if (this->args_.scale_per_k_tile) return;
    wait_for_scales();
    for_each_scale<kTile.tokens>(0, [&](int i, float scale) { acc[i] *= scale; });
    release_scales();
  }

  __device__ __forceinline__ void wait_for_scales() const { scales_state_.consumer_wait(this->shared_.small.side[0]); }
  __device__ __forceinline__ void release_scales() {
    ptx::mbarrier_arrive(this->shared_.small.side[0].empty[scales_state_.stage]);
    scales_state_.advance();
  }

  // Calls visit(index, scale) for the lane's accumulators of kTokens tokens from `token` on. The scale of its lower row
  // lies kLowerRow after that of its upper row: 0 where they share one, which halves the multiplications.
  template <int kTokens, int kLowerRow = 8, class Visitor>
  __device__ __forceinline__ void for_each_scale(int token, const Visitor& visit) const {
    const float* scales = this->shared_.small.scales[scales_state_.stage];
    const float* rows = scales + kTile.tokens + this->row_ + ptx::lane_index() / 4;
    const float of_row[2] = {rows[0] * this->args_.scale_factor, rows[kLowerRow] * this->args_.scale_factor};
    const auto* tokens = reinterpret_cast<const float2*>(scales + token) + ptx::lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
      const float2 of_token = tokens[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(i + j, (j % 2 == 0 ? of_token.x : of_token.y) * of_row[j / 2]);
    }
  }

  PipelineState<Base::Shared::kStages> scales_state_;
};

}  // namespace kernlet::kernels::matmul_tiles
