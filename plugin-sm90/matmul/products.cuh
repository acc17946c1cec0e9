// The main loops of the tiled matmul: what a warp does to add up one tile. Each has
//   start(tile)     begins to load what the rings do not bring
//   multiply(sums)  adds the warp's steps of that tile to the sums
//
// A stage is released only when what was read from it has been used: an arrival may overtake a load.
#pragma once

#include "plugin-sm90/matmul/schedule.cuh"
#include "plugin-sm90/ptx/wgmma.cuh"
#include "plugins/families/matmul/kernels/decoders/decoders.cuh"

namespace kernlet::kernels::matmul_tiles {

constexpr int kProductsInBox = kKTileBytes / 32;

template <class W, class X, MatmulTile kTile>
class ProductBase {
 public:
  using Shared = TilesShared<W, X, kTile>;
  using Sums = float[kTile.tokens / 2];

  __device__ __forceinline__ ProductBase(const Arguments& a, Shared& shared, int warp)
      : a_(a.product),
        shared_(shared),
        turn_(warp * kMmaRows / kTile.rows),
        row_(warp * kMmaRows % kTile.rows),
        steps_(a),
        first_stage_(ptx::wgmma_descriptor_128b(shared.rings.stages[turn_])),
        releases_(ptx::lane_index() < (a.multicast_x ? 2 : 1) ? 1 : 0),
        emptied_(ptx::mapa(shared.small.inputs[turn_].empty,
                           a.multicast_x ? ptx::lane_index() % 2 : ptx::cluster_ctarank())) {
    ptx::keep_in_register(releases_);
  }

  __device__ __forceinline__ void start(const BlockPart& /*tile*/) {}

 protected:
  [[nodiscard]] __device__ __forceinline__ const u8* rows(int first) const {
    return shared_.rings.stages[turn_][at_.stage].rows[first];
  }
  [[nodiscard]] __device__ __forceinline__ u64 describe(int row) const {
    return ptx::advance_descriptor(first_stage_,
                                   at_.stage * int{sizeof(typename Shared::Stage) / 16} + row * (kKTileBytes / 16));
  }
  __device__ __forceinline__ void consumer_wait() const { at_.consumer_wait(shared_.small.inputs[turn_]); }

  // To each block that loads into the stage.
  __device__ __forceinline__ void release(int stage) const {
    if (releases_ != 0) ptx::mbarrier_arrive_cluster(emptied_ + stage * sizeof(u64));
  }

  // Queues the products of this stage's weights with the tokens from `token` on.
  template <class Sum, int kCount>
  __device__ __forceinline__ void multiply_stage(Sum (&sums)[kCount], int token, bool adds) const {
    const u64 w = describe(kTile.tokens + row_ / kWgmmaRows * kWgmmaRows);
    const u64 x = describe(token);
    constexpr int kWeightsApart = kIsSame<W, Transposed> ? kKTileBytes : 2;
    ptx::fence_operand(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProductsInBox; ++i)
      ptx::wgmma<W, X>(sums, ptx::advance_descriptor(w, kWeightsApart * i), ptx::advance_descriptor(x, 2 * i),
                       adds || i > 0);
    ptx::wgmma_commit_group();
  }

  // Each stage's products run while the next is waited for.
  template <class Sum, int kCount>
  __device__ __forceinline__ void multiply_stages(Sum (&sums)[kCount]) {
    if (steps_.first >= steps_.end) return;
    int previous = 0;
#pragma unroll 1
    for (int step = steps_.first;; at_.advance()) {
      consumer_wait();
      multiply_stage(sums, 0, true);
      ptx::wgmma_wait_group<1>(sums);
      if (step > steps_.first) release(previous);
      previous = at_.stage;
      if (++step == steps_.end) break;
    }
    ptx::wgmma_wait_group<0>(sums);
    release(previous);
    at_.advance();
  }

  const MatmulArguments& a_;
  Shared& shared_;
  int turn_;
  int row_;  // The warp's first, in the tile.
  Steps steps_;
  u64 first_stage_;
  u32 releases_;
  u32 emptied_;
  PipelineState<Shared::kStages> at_;
};

// Weights of x's type.
template <class Arch, class W, class X, MatmulTile kTile>
class Product : public ProductBase<W, X, kTile> {
  using Base = ProductBase<W, X, kTile>;

 public:
  using Base::Base;
  __device__ __forceinline__ void multiply(typename Base::Sums& sums) { this->multiply_stages(sums); }
};

// Two 8-bit operands. The tensor cores add FP8 products with few bits, so those sums move on after every box.
template <class Arch, class W, class X, MatmulTile kTile>
  requires OperandKinds<W, X>::kStagesScales
class Product<Arch, W, X, kTile> : public ProductBase<W, X, kTile> {
  using Base = ProductBase<W, X, kTile>;
  static constexpr int kPartTokens = lesser(kTile.tokens, 128);

 public:
  using Base::Base;

  __device__ __forceinline__ void multiply(typename Base::Sums& sums) {
    if (this->steps_.first >= this->steps_.end) return;
    if constexpr (kIsSame<W, RowInt8>) {
      u32 integers[kTile.tokens / 2];
      ptx::zero_accumulators(integers);
      this->multiply_stages(integers);
      wait_for_scales();
      for_each_scale<kTile.tokens>(0, [&](int i, float scale) { sums[i] = widen(integers[i]) * scale; });
      release_scales();
    } else if constexpr (kIsSame<W, LongInt8>) {
      multiply_by_boxes<u32>(sums);
    } else {
      multiply_by_boxes<float>(sums);
    }
  }

 private:
  static __device__ __forceinline__ float widen(u32 sum) { return static_cast<float>(static_cast<int>(sum)); }
  static __device__ __forceinline__ float widen(float sum) { return sum; }

  template <class Sum>
  __device__ __forceinline__ void multiply_by_boxes(typename Base::Sums& sums) {
    Sum part[kPartTokens / 2];
    ptx::zero_accumulators(part);
#pragma unroll 1
    for (int step = this->steps_.first; step < this->steps_.end; ++step, this->at_.advance()) {
      this->consumer_wait();
#pragma unroll
      for (int token = 0; token < kTile.tokens; token += kPartTokens) {
        this->multiply_stage(part, token, false);
        if (token == 0 && this->a_.scale_per_box) wait_for_scales();
        ptx::wgmma_wait_group<0>(part);
        if (token + kPartTokens == kTile.tokens) this->release(this->at_.stage);
        const auto add_scaled = [&](int i, float scale) { sums[token / 2 + i] += widen(part[i]) * scale; };
        if (this->a_.slab_has_one_scale) {
          for_each_scale<kPartTokens, 0>(token, add_scaled);
        } else if (this->a_.scale_per_box) {
          for_each_scale<kPartTokens>(token, add_scaled);
        } else {
#pragma unroll
          for (int i = 0; i < kPartTokens / 2; ++i) sums[token / 2 + i] += widen(part[i]);
        }
      }
      if (this->a_.scale_per_box) release_scales();
    }
    if (this->a_.scale_per_box) return;
    wait_for_scales();
    for_each_scale<kTile.tokens>(0, [&](int i, float scale) { sums[i] *= scale; });
    release_scales();
  }

  __device__ __forceinline__ void wait_for_scales() const { scales_at_.consumer_wait(this->shared_.small.helped[0]); }
  __device__ __forceinline__ void release_scales() {
    ptx::mbarrier_arrive(this->shared_.small.helped[0].empty[scales_at_.stage]);
    scales_at_.advance();
  }

  // Visits the lane's sums for kTokens tokens, with the scale of each in this stage.
  template <int kTokens, int kLowerRow = 8, class Visitor>
  __device__ __forceinline__ void for_each_scale(int token, const Visitor& visit) const {
    const float* scales = this->shared_.small.scales[scales_at_.stage];
    const float* rows = scales + kTile.tokens + this->row_ + ptx::lane_index() / 4;
    const float of_row[2] = {rows[0] * this->a_.scale_factor, rows[kLowerRow] * this->a_.scale_factor};
    const auto* tokens = reinterpret_cast<const float2*>(scales + token) + ptx::lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
      const float2 of_token = tokens[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(i + j, (j % 2 == 0 ? of_token.x : of_token.y) * of_row[j / 2]);
    }
  }

  PipelineState<Base::Shared::kStages> scales_at_;
};

// Each warp decodes its own slab. With wgmma it decodes one box while the tensor cores multiply the one before.
template <class Arch, class W, class X, MatmulTile kTile>
  requires OperandKinds<W, X>::kDecodes
class Product<Arch, W, X, kTile> : public ProductBase<W, X, kTile> {
  using Base = ProductBase<W, X, kTile>;
  using Layout = DecoderLayout<W>;

 public:
  __device__ __forceinline__ Product(const Arguments& a, typename Base::Shared& shared, int warp)
      : Base(a, shared, warp),
        decoder_(a.product, shared.small.tables, shared.small.decoded[warp]),
        own_rows_(a.product, 0, 1),
        pitch_(helpers_copy<W, X>(a) ? Layout::kPitch : Layout::kMappedPitch),
        releases_weights_(ptx::lane_index() == 0 || helpers_copy<W, X>(a)) {}

  __device__ __forceinline__ void start(const BlockPart& tile) {
    const i64 first_row = tile.first_weight_row(this->a_) + this->row_;
    own_rows_ = {this->a_, first_row, tile.rows - this->row_};
    offset_ = static_cast<u32>(reinterpret_cast<u64>(this->a_.w.parts[kCodes]) + first_row * this->a_.w_pitch);
    decoder_.fetch_scales(own_rows_, this->steps_.first + this->turn_);
  }

  __device__ __forceinline__ void multiply(typename Base::Sums& sums) {
    const int first = this->steps_.first + this->turn_;
    if (first >= this->steps_.end) return;
    auto& barriers = this->shared_.small.helped[this->turn_];
    int used = 0;  // The stage of weights of the step before.
    const auto release_both = [&] {
      __syncwarp();
      if (releases_weights_) ptx::mbarrier_arrive(barriers.empty[used]);
      if (!uses_wgmma(kTile)) this->release(previous_);
    };
    ptx::fence_operand(sums);
#pragma unroll 1
    for (int step = first; step < this->steps_.end; step += kTile.depth, weights_at_.advance()) {
      if (step > first) release_both();
      used = weights_at_.stage;
      const StoredStep<W> stored{this->shared_.rings.stored[this->turn_][used][0].bytes + this->row_ * pitch_, pitch_,
                                 offset_ + step * Layout::kStepBytes, static_cast<u32>(this->a_.w_pitch)};
      weights_at_.consumer_wait(barriers);
      decoder_.prepare(stored, step);
      decoder_.fetch_scales(own_rows_, step + kTile.depth);
      if constexpr (uses_wgmma(kTile)) {
        multiply_by_warpgroup(stored, sums, step > first);
      } else {
        multiply_by_warp(stored, sums);
      }
    }
    if constexpr (uses_wgmma(kTile)) {
      ptx::wgmma_wait_group<0>(sums);
      this->release(previous_);
      release_both();
    }
  }

 private:
  __device__ __forceinline__ void multiply_by_warpgroup(const StoredStep<W>& stored, typename Base::Sums& sums,
                                                        bool has_previous) {
#pragma unroll
    for (int box = 0; box < kKTilesPerStep; ++box) {
      BoxPairs weights;
      decoder_.decode(stored, box, weights);
      const u64 x = this->describe(0);
      this->consumer_wait();
      ptx::fence_operand(weights.of);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kProductsInBox; ++i)
        ptx::wgmma<X>(sums, weights.fragment(i), ptx::advance_descriptor(x, 2 * i), true);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>(sums);
      if (box > 0 || has_previous) this->release(previous_);
      previous_ = this->at_.stage;
      this->at_.advance(box == kKTilesPerStep - 1 || Base::Shared::kStages % kKTilesPerStep != 0);
    }
  }

  __device__ __forceinline__ void multiply_by_warp(const StoredStep<W>& stored, typename Base::Sums& sums) {
    const auto* x = reinterpret_cast<const SwizzledTile<kTile.tokens, kKTileBytes>*>(this->rows(0));
    this->consumer_wait();
#pragma unroll
    for (int box = 0; box < kKTilesPerStep; ++box) {
      BoxPairs weights;
      decoder_.decode(stored, box, weights);
      multiply_by_mma<Arch, X>(weights, x[box], sums);
    }
    previous_ = this->at_.stage;
    this->at_.advance();
  }

  Decoder<Arch, W, X> decoder_;
  OwnRows own_rows_;
  u32 pitch_;
  bool releases_weights_;
  u32 offset_ = 0;
  int previous_ = 0;  // The stage of x that the products before have read.
  PipelineState<Base::Shared::kStoredStages> weights_at_;
};

}  // namespace kernlet::kernels::matmul_tiles
