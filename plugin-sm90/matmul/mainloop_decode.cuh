// The mixed-input mainloop of matmul_tiles, for quantized weights and f16 or bf16 x. Each warp decodes (dequantizes)
// its own slab from the side pipeline into A fragments in registers. With wgmma it decodes one k-tile while the tensor
// cores multiply the one before.
#pragma once

#include "plugin-sm90/matmul/mainloop.cuh"
#include "plugins/families/matmul/kernels/decoders/decoders.cuh"

namespace kernlet::kernels::matmul_tiles {

template <class Arch, class W, class X, MatmulTile kTile>
  requires OperandKinds<W, X>::kDecodes
class Mainloop<Arch, W, X, kTile> : public MainloopBase<W, X, kTile> {
  using Base = MainloopBase<W, X, kTile>;
  using Layout = DecoderLayout<W>;

 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, typename Base::Shared& shared, int warp)
      : Base(args, shared, warp),
        decoder_(args.matmul, shared.small.tables, shared.small.scratch[warp]),
        scale_rows_(args.matmul, 0, 1),
        pitch_(side_uses_cp_async<W, X>(args) ? Layout::kPitch : Layout::kTmaPitch),
        lane_releases_packed_(ptx::lane_index() == 0 || side_uses_cp_async<W, X>(args)) {}

  __device__ __forceinline__ void prefetch(const WorkTile& tile) {
    const i64 first_row = tile.first_weight_row(this->args_) + this->row_;
    scale_rows_ = {this->args_, first_row, tile.rows - this->row_};
    offset_ = static_cast<u32>(reinterpret_cast<u64>(this->args_.w.parts[kCodes]) + first_row * this->args_.w_pitch);
    decoder_.fetch_scales(scale_rows_, this->steps_.first + this->slice_);
  }

  __device__ __forceinline__ void run(typename Base::Accumulators& acc) {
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
      if constexpr (uses_wgmma(kTile)) {
        wgmma_step(packed, acc, step > first);
      } else {
        mma_step(packed, acc);
      }
    }

    // Drain. On mma a block computes one tile only, so no producer waits for its last stages.
    if constexpr (uses_wgmma(kTile)) {
      ptx::wgmma_wait_group<0>(acc);
      this->consumer_release(previous_stage_);
      release_step();
    }
  }

 private:
  // A stage of x is one k-tile. It is released once its wgmmas are done, which is during the next k-tile.
  __device__ __forceinline__ void wgmma_step(const PackedStep<W>& packed, typename Base::Accumulators& acc,
                                             bool has_previous) {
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

  Decoder<Arch, W, X> decoder_;
  ScaleRows scale_rows_;
  u32 pitch_;  // The bytes between packed rows in shared memory.
  bool lane_releases_packed_;
  u32 offset_ = 0;          // The low bits of the slab's address in global memory.
  int previous_stage_ = 0;  // The stage of x that was multiplied last and is not yet released.
  PipelineState<Base::Shared::kPackedStages> packed_state_;
};

}  // namespace kernlet::kernels::matmul_tiles
