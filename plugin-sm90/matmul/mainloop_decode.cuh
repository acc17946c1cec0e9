// The mixed-input mainloop of matmul_tiles, for quantized weights and 16-bit or FP8 x. Each warp decodes (dequantizes)
// its own slab from the side pipeline into A fragments in registers. With wgmma it decodes one k-tile while the tensor
// cores multiply the one before.
#pragma once

#include "plugin-sm90/matmul/mainloop.cuh"
#include "plugins/families/matmul/kernels/decoders/decoders.cuh"
#include "plugins/families/matmul/kernels/decoders/to_fp8.cuh"

namespace kernlet::kernels::matmul_tiles {

template <class Arch, class W, class X>
struct DecoderFor {
  using Type = Decoder<Arch, W, X>;
};
template <class Arch, class W>
struct DecoderFor<Arch, W, Fp8E4m3> {
  using Type = Fp8Decoder<W>;
};

template <class Arch, class W, class X, MatmulTile kTile>
  requires OperandKinds<W, X>::kDecodes
class Mainloop<Arch, W, X, kTile> : public MainloopBase<W, X, kTile> {
  using Base = MainloopBase<W, X, kTile>;
  using Layout = DecoderLayout<W>;
  static constexpr bool kIsFp8 = OperandKinds<W, X>::kScaled;
  static constexpr int kPassTokens = 128;  // With FP8, the tokens whose partial sums fit beside the accumulators.

 public:
  using OwnDecoder = typename DecoderFor<Arch, W, X>::Type;

  __device__ __forceinline__ Mainloop(const Arguments& args, typename Base::Shared& shared, int warp)
      : Base(args, shared, warp),
        decoder_(args.matmul, shared.small.tables, shared.small.scratch[warp]),
        scale_rows_(args.matmul, 0, 1),
        pitch_(side_uses_cp_async<W, X>(args) ? Layout::kPitch : Layout::kTmaPitch),
        lane_releases_packed_(ptx::lane_index() == 0 || side_uses_cp_async<W, X>(args)) {}

  __device__ __forceinline__ void prefetch(const WorkTile& tile) {
    Base::prefetch(tile);
    const i64 first_row = tile.first_weight_row(this->args_) + this->row_;
    scale_rows_ = {this->args_, first_row, tile.rows - this->row_};
    offset_ = static_cast<u32>(reinterpret_cast<u64>(this->args_.w.parts[kCodes]) + first_row * this->args_.w_pitch);
    decoder_.fetch_scales(scale_rows_, this->steps_.first + this->slice_);
    if constexpr (kIsFp8) tokens_ = {static_cast<int>(tile.first_token), tile.tokens, 0};
  }

  __device__ __forceinline__ void run(typename Base::Accumulators& acc) {
    if constexpr (kIsFp8) {
      run_steps(acc);
    } else {
      this->with_own_tokens(acc, [&](auto& own) { run_steps(own); });
    }
  }

 private:
  template <int kCount>
  __device__ __forceinline__ void run_steps(float (&acc)[kCount]) {
    const int first = this->steps_.first + this->slice_;
    if (first >= this->steps_.end) return;
    auto& side = this->shared_.small.side[this->slice_];
    int packed_stage = 0;
    // Releases the last step's packed weights, and on mma its x, once every lane has finished with them.
    const auto release_step = [&] {
      __syncwarp();
      if (lane_releases_packed_) ptx::mbarrier_arrive(side.empty[packed_stage]);
      if (!uses_wgmma(kTile)) this->consumer_release(previous_stage_);
    };
    [[maybe_unused]] float partial[kPassTokens / 2];
    if constexpr (kIsFp8) ptx::zero_accumulators(partial);
    ptx::fence_operand(acc);
#pragma unroll 1
    for (int step = first; step < this->steps_.end; step += kTile.k_slices, packed_state_.advance()) {
      if (step > first) release_step();
      packed_stage = packed_state_.stage;
      const PackedStep<W> packed{
          this->shared_.buffers.packed[this->slice_][packed_stage][0].bytes + this->row_ * pitch_, pitch_,
          offset_ + step * Layout::kStepBytes, static_cast<u32>(this->args_.w_pitch)};
      packed_state_.consumer_wait(side);

      // Prepare this step's scales, and start to load the next step's.
      decoder_.prepare(packed, step);
      decoder_.fetch_scales(scale_rows_, step + kTile.k_slices);
      if constexpr (kIsFp8) {
        fp8_step(packed, partial, acc);
      } else if constexpr (uses_wgmma(kTile)) {
        wgmma_step(packed, acc, step > first);
      } else {
        mma_step(packed, acc);
      }
    }

    // Drain. On mma a block computes one tile only, so no producer waits for its last stages.
    if constexpr (uses_wgmma(kTile) && !kIsFp8) {
      ptx::wgmma_wait_group<0>(acc);
      this->consumer_release(previous_stage_);
    }
    if constexpr (uses_wgmma(kTile)) release_step();
    if constexpr (kIsFp8) scale_by_tokens(acc);
  }

  // While one warpgroup decodes or promotes, the tensor cores serve the other.
  __device__ __forceinline__ void fp8_step(const PackedStep<W>& packed, float (&partial)[kPassTokens / 2],
                                           typename Base::Accumulators& acc) {
#pragma unroll
    for (int k_tile = 0; k_tile < OperandKinds<W, X>::kStepKTiles; ++k_tile, this->state_.advance()) {
      Fp8Fragments weights;
      decoder_.decode(packed, k_tile, weights);
      this->consumer_wait();
#pragma unroll
      for (int token = 0; token < kTile.tokens; token += kPassTokens) {
        if (token > 0 && tokens_.tokens <= token) break;
        const u64 x = this->descriptor(token);
        ptx::fence_operand(weights.runs);
        ptx::fence_operand(partial);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kWgmmasPerKTile; ++i) {
          const u32(&run)[4] = weights.runs[i];
          ptx::wgmma<X>(partial, uint4{run[0], run[1], run[2], run[3]}, ptx::advance_descriptor(x, kWgmmaChunks * i),
                        i > 0);
        }
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>(partial);
#pragma unroll
        for (int i = 0; i < kPassTokens / 2; ++i)
          acc[token / 2 + i] = fmaf(partial[i], weights.scales[i / 2 % 2], acc[token / 2 + i]);
        ptx::fence_operand(acc);
      }
      this->consumer_release(this->state_.stage);
    }
  }

  // A token outside the tile takes the last one's scale.
  __device__ __forceinline__ void scale_by_tokens(typename Base::Accumulators& acc) const {
    const ScaleGrid& grid = this->args_.x_scales;
#pragma unroll
    for (int i = 0; i < kTile.tokens / 4; ++i) {
      const int token = min(i / 2 * kMmaTokens + ptx::lane_index() % 4 * 2 + i % 2, tokens_.tokens - 1);
      const float scale = grid.values[static_cast<u32>(tokens_.first + token) * grid.per_row];
      acc[i / 2 * 4 + i % 2] *= scale;
      acc[i / 2 * 4 + i % 2 + 2] *= scale;
    }
  }

  // A stage of x is one k-tile. It is released once its wgmmas are done, which is during the next k-tile.
  template <int kCount>
  __device__ __forceinline__ void wgmma_step(const PackedStep<W>& packed, float (&acc)[kCount], bool has_previous) {
#pragma unroll
    for (int k_tile = 0; k_tile < kKTilesPerStep; ++k_tile) {
      WeightFragments weights;
      decoder_.decode(packed, k_tile, weights);
      const u64 x = this->descriptor(0);
      this->consumer_wait();
      ptx::fence_operand(weights.pairs);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kWgmmasPerKTile; ++i)
        ptx::wgmma<X>(acc, weights.fragment(i), ptx::advance_descriptor(x, kWgmmaChunks * i), true);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>(acc);
      if (k_tile > 0 || has_previous) this->consumer_release(previous_stage_);
      previous_stage_ = this->state_.stage;
      this->state_.advance(k_tile == kKTilesPerStep - 1 || Base::Shared::kStages % kKTilesPerStep != 0);
    }
  }

  // A stage of x is a whole step.
  __device__ __forceinline__ void mma_step(const PackedStep<W>& packed, typename Base::Accumulators& acc) {
    const auto* x = reinterpret_cast<const SwizzledTile<kTile.tokens, kKTileBytes>*>(this->stage_row(0));
    this->consumer_wait();
#pragma unroll
    for (int k_tile = 0; k_tile < kKTilesPerStep; ++k_tile) {
      WeightFragments weights;
      decoder_.decode(packed, k_tile, weights);
      mma_k_tile<Arch, X>(weights, x[k_tile], acc);
    }
    previous_stage_ = this->state_.stage;
    this->state_.advance();
  }

  OwnDecoder decoder_;
  ScaleRows scale_rows_;
  TokenTile tokens_{};  // Only with FP8.
  u32 pitch_;           // The bytes between packed rows in shared memory.
  bool lane_releases_packed_;
  u32 offset_ = 0;          // The low bits of the slab's address in global memory.
  int previous_stage_ = 0;  // The stage of x that was multiplied last and is not yet released.
  PipelineState<Base::Shared::kPackedStages> packed_state_;
};

}  // namespace kernlet::kernels::matmul_tiles
