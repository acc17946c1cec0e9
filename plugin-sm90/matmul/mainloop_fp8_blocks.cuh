// The mainloop of matmul_tiles for blockwise FP8, where a tile's weights have one scale in each k-tile. A and B are
// swapped: the tokens are wgmma's 64-row side. A lane's partial sums then need two scales in all, where otherwise each
// of its tokens would need one. The scales go straight to registers, without the side pipeline.
//
// A warpgroup takes 64 of every 128 tokens, by all of the tile's rows. It makes one pass for each 128.
#pragma once

#include "plugin-sm90/matmul/epilogue.cuh"
#include "plugin-sm90/matmul/mainloop.cuh"

namespace kernlet::kernels::matmul_tiles {

template <class Arch, class X, MatmulTile kTile>
class Mainloop<Arch, Fp8Blocks, X, kTile> : public MainloopBase<Fp8Blocks, X, kTile> {
  using Base = MainloopBase<Fp8Blocks, X, kTile>;
  static constexpr int kPasses = kTile.tokens / kTile.rows;
  // The four lanes of a quad have the same tokens, so each fetches their scales for another of four steps.
  static constexpr int kQuad = 4;
  static_assert(kTile.rows == 2 * kWgmmaRows, "two warpgroups share the tokens");

 public:
  using Accumulators = SwappedAccumulators<kTile>;
  using Base::Base;

  __device__ __forceinline__ void prefetch(const WorkTile& tile) {
    first_token_ = static_cast<u32>(tile.first_token);
    tokens_ = tile.tokens;
    w_scales_ = this->args_.w_scales.of_row(tile.rows > 0 ? static_cast<u32>(tile.first_weight_row(this->args_)) : 0);
  }

  __device__ __forceinline__ void run(Accumulators& acc) {
    if (this->steps_.first >= this->steps_.end) return;
    float partial[kTile.rows / 2];
    ptx::zero_accumulators(partial);
    float scales[2 * kPasses] = {};
    fetch_scales(this->steps_.first);
#pragma unroll 1
    for (int step = this->steps_.first; step < this->steps_.end; ++step, this->state_.advance()) {
      const int source_lane = (step - this->steps_.first) % kQuad;
      this->consumer_wait();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        issue_pass(partial, pass * kTile.rows + this->row_ / kWgmmaRows * kWgmmaRows);

        // While the wgmmas run, get this step's scales, and every fourth step fetch those of the next four.
        if (pass == 0 && source_lane == 0) {
#pragma unroll
          for (int i = 0; i < 2 * kPasses; ++i) scales[i] = next_x_scales_[i] * next_w_scale_;
          fetch_scales(step + kQuad);
        }
        const float of_token[2] = {__shfl_sync(ptx::kFullMask, scales[2 * pass], source_lane, kQuad),
                                   __shfl_sync(ptx::kFullMask, scales[2 * pass + 1], source_lane, kQuad)};

        // Promote the partial sums to the accumulators.
        ptx::wgmma_wait_group<0>(partial);
        if (pass == kPasses - 1) this->consumer_release(this->state_.stage);
#pragma unroll
        for (int i = 0; i < kTile.rows / 2; ++i) acc.of[pass][i] += partial[i] * of_token[i / 2 % 2];
      }
    }
  }

 private:
  __device__ __forceinline__ void issue_pass(float (&partial)[kTile.rows / 2], int token) const {
    const u64 x = this->descriptor(token);
    const u64 w = this->descriptor(kTile.tokens);
    ptx::fence_operand(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kWgmmasPerKTile; ++i) {
      ptx::wgmma<X, Fp8E4m3>(partial, ptx::advance_descriptor(x, kWgmmaChunks * i),
                             ptx::advance_descriptor(w, kWgmmaChunks * i), i > 0);
    }
    ptx::wgmma_commit_group();
  }

  // A step or token past the end takes the last one's scale.
  __device__ __forceinline__ void fetch_scales(int first_step) {
    const MatmulArguments& args = this->args_;
    const auto k_tile = static_cast<u32>(min(first_step + ptx::lane_index() % kQuad, this->steps_.end - 1));
    const u32 column = args.x_scales.column_of(k_tile);
    next_w_scale_ = w_scales_[args.w_scales.column_of(k_tile)];
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int token = i / 2 * kTile.rows + this->row_ + i % 2 * 8 + ptx::lane_index() / 4;
      next_x_scales_[i] = args.x_scales.of_row(first_token_ + min(token, tokens_ - 1))[column];
    }
  }

  u32 first_token_ = 0;
  int tokens_ = 0;
  const float* w_scales_ = nullptr;
  float next_x_scales_[2 * kPasses];
  float next_w_scale_ = 0;
};

}  // namespace kernlet::kernels::matmul_tiles
