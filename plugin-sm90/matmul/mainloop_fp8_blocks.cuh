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
    const MatmulArguments& args = this->args_;
    const int token = this->row_ + ptx::lane_index() / 4;
    tokens_ = tile.tokens - this->row_ / kWgmmaRows * kWgmmaRows;
    w_scales_ = args.w_scales.of_row(tile.rows > 0 ? static_cast<u32>(tile.first_weight_row(args)) : 0);
    // A token past the end takes the last one's scale.
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int own = max(min(i / 2 * kTile.rows + token + i % 2 * 8, tile.tokens - 1), 0);
      x_scales_[i] = static_cast<u32>(args.x_scales.of_row(tile.first_token + own) - args.x_scales.values);
    }
  }

  // Whatever need not wait for a pass's wgmmas is done while they run.
  __device__ __forceinline__ void run(Accumulators& acc) {
    const int end = this->steps_.end;
    if (tokens_ <= 0) return skip_steps();
    if (this->steps_.first >= end) return;
    float partial[kTile.rows / 2];
    ptx::zero_accumulators(partial);
    fetch_scales(this->steps_.first);
    this->consumer_wait();
#pragma unroll 1
    for (int first = this->steps_.first; first < end; first += kQuad) {
      float scales[2 * kPasses];
#pragma unroll
      for (int step = 0; step < kQuad; ++step) {
        if (step > 0 && first + step >= end) break;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const bool is_last = pass == kPasses - 1 || (pass + 1) * kTile.rows >= tokens_;
          issue_pass(partial, pass * kTile.rows + this->row_ / kWgmmaRows * kWgmmaRows);
          if (step == 0 && pass == 0) {
            combine_scales(scales);
            fetch_scales(first + kQuad);
          }
          const float of_token[2] = {__shfl_sync(ptx::kFullMask, scales[2 * pass], step, kQuad),
                                     __shfl_sync(ptx::kFullMask, scales[2 * pass + 1], step, kQuad)};
          const int stage = this->state_.stage;
          if (is_last) {
            this->state_.advance();
            if (first + step + 1 < end) this->consumer_wait();
          }

          // Promote the partial sums to the accumulators.
          ptx::wgmma_wait_group<0>(partial);
          if (is_last) this->consumer_release(stage);
#pragma unroll
          for (int i = 0; i < kTile.rows / 2; ++i) acc.of[pass][i] += partial[i] * of_token[i / 2 % 2];
          if (is_last) break;
        }
      }
    }
  }

 private:
  // For a warpgroup that has no tokens.
  __device__ __forceinline__ void skip_steps() {
#pragma unroll 1
    for (int step = this->steps_.first; step < this->steps_.end; ++step, this->state_.advance()) {
      this->consumer_wait();
      this->consumer_release(this->state_.stage);
    }
  }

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

  __device__ __forceinline__ void combine_scales(float (&scales)[2 * kPasses]) const {
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) scales[i] = next_x_scales_[i] * next_w_scale_;
  }

  // A step past the end takes the last one's scale.
  __device__ __forceinline__ void fetch_scales(int first_step) {
    const MatmulArguments& args = this->args_;
    const auto k_tile = static_cast<u32>(min(first_step + static_cast<int>(threadIdx.x % kQuad), this->steps_.end - 1));
    const auto load = [](const float* at) {
      return float_from_bits(ptx::ld_global_early(reinterpret_cast<const u32*>(at)));
    };
    const u32 column = args.x_scales.column_of(k_tile);
    next_w_scale_ = load(w_scales_ + args.w_scales.column_of(k_tile));
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) next_x_scales_[i] = load(args.x_scales.values + (x_scales_[i] + column));
  }

  int tokens_ = 0;                  // From the warpgroup's first on.
  u32 x_scales_[2 * kPasses] = {};  // Where those of the lane's tokens start.
  const float* w_scales_ = nullptr;
  float next_x_scales_[2 * kPasses];
  float next_w_scale_ = 0;
};

}  // namespace kernlet::kernels::matmul_tiles
