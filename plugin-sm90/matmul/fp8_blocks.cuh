// The tiled matmul for FP8 weights in blocks as tall as a tile. The operands change sides: tokens are on the 64-row
// side of the wgmma, so that a lane's sums of a box have two scales between them, where otherwise each pair has its
// own.
//
// A warpgroup takes 64 of every 128 tokens, by all of the tile's rows.
#pragma once

#include "plugin-sm90/matmul/products.cuh"
#include "plugin-sm90/matmul/tile_output.cuh"

namespace kernlet::kernels::matmul_tiles {

template <class Arch, class X, MatmulTile kTile>
class Product<Arch, Fp8Blocks, X, kTile> : public ProductBase<Fp8Blocks, X, kTile> {
  using Base = ProductBase<Fp8Blocks, X, kTile>;
  static constexpr int kParts = kTile.tokens / kTile.rows;
  static constexpr int kQuad = 4;  // Lanes with the same tokens. Each fetches their scales for another step.
  static_assert(kTile.rows == 2 * kWgmmaRows, "two warpgroups share the tokens");

 public:
  using Sums = SumsByToken<kTile>;
  using Base::Base;

  __device__ __forceinline__ void start(const BlockPart& tile) {
    first_token_ = static_cast<u32>(tile.first_token);
    tokens_ = tile.tokens;
    w_scales_ = this->a_.w_scales.of_row(tile.rows > 0 ? static_cast<u32>(tile.first_weight_row(this->a_)) : 0);
  }

  __device__ __forceinline__ void multiply(Sums& sums) {
    if (this->steps_.first >= this->steps_.end) return;
    float part[kTile.rows / 2];
    ptx::zero_accumulators(part);
    float scales[2 * kParts] = {};
    fetch_scales(this->steps_.first);
#pragma unroll 1
    for (int step = this->steps_.first; step < this->steps_.end; ++step, this->at_.advance()) {
      const int holder = (step - this->steps_.first) % kQuad;
      this->consumer_wait();
#pragma unroll
      for (int which = 0; which < kParts; ++which) {
        multiply_part(part, which * kTile.rows + this->row_ / kWgmmaRows * kWgmmaRows);
        if (which == 0 && holder == 0) {
#pragma unroll
          for (int i = 0; i < 2 * kParts; ++i) scales[i] = next_x_[i] * next_w_;
          fetch_scales(step + kQuad);
        }
        const float of_token[2] = {__shfl_sync(ptx::kFullMask, scales[2 * which], holder, kQuad),
                                   __shfl_sync(ptx::kFullMask, scales[2 * which + 1], holder, kQuad)};
        ptx::wgmma_wait_group<0>(part);
        if (which == kParts - 1) this->release(this->at_.stage);
#pragma unroll
        for (int i = 0; i < kTile.rows / 2; ++i) sums.of[which][i] += part[i] * of_token[i / 2 % 2];
      }
    }
  }

 private:
  __device__ __forceinline__ void multiply_part(float (&part)[kTile.rows / 2], int token) const {
    const u64 x = this->describe(token);
    const u64 w = this->describe(kTile.tokens);
    ptx::fence_operand(part);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProductsInBox; ++i)
      ptx::wgmma<X, Fp8E4m3>(part, ptx::advance_descriptor(x, 2 * i), ptx::advance_descriptor(w, 2 * i), i > 0);
    ptx::wgmma_commit_group();
  }

  // Past the last step or token, any scale will do.
  __device__ __forceinline__ void fetch_scales(int first_step) {
    const MatmulArguments& a = this->a_;
    const auto box = static_cast<u32>(min(first_step + ptx::lane_index() % kQuad, this->steps_.end - 1));
    const u32 column = a.x_scales.column_of(box);
    next_w_ = w_scales_[a.w_scales.column_of(box)];
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const int token = i / 2 * kTile.rows + this->row_ + i % 2 * 8 + ptx::lane_index() / 4;
      next_x_[i] = a.x_scales.of_row(first_token_ + min(token, tokens_ - 1))[column];
    }
  }

  u32 first_token_ = 0;
  int tokens_ = 0;
  const float* w_scales_ = nullptr;
  float next_x_[2 * kParts];
  float next_w_ = 0;
};

}  // namespace kernlet::kernels::matmul_tiles
