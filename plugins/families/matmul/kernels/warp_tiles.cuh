// Matmul by plain weights, or of two 8-bit or split operands, on mma or the CUDA cores. All threads fill a multistage
// cp.async pipeline. Each warp takes a part of the tile, and with sliced-K a part of each stage's columns. It loads the
// fragments of its next mma while the tensor cores work on these.
#pragma once

#include "plugins/families/matmul/kernels/simt_mma.cuh"
#include "plugins/families/matmul/kernels/tile_copier.cuh"
#include "plugins/families/matmul/kernels/warp_epilogue.cuh"
#include "plugins/families/matmul/kernels/warp_scales.cuh"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::kernels::matmul_warp_tiles {

using Arguments = WarpTilesArguments;

// A warp's operands for one mma's depth, which is two chunks of K.
template <class Arch, class W, class X, MatmulTile kTile>
class Fragments {
  using Place = WarpPlace<kTile>;
  using Stage = typename WarpTilesShared<W, kTile>::Stage;
  static constexpr bool kIsSplit = kIsSame<X, SplitF32>;
  static constexpr bool kIsTransposed = kIsSame<W, Transposed>;
  static constexpr int kChunks = 2 * kTile.columns_per_step / 16 / kTile.k_slices;  // The warp's, in a row of a stage.
  static_assert(Place::kGroups % 2 == 0, "x is read 16 tokens at a time");

 public:
  static constexpr int kInStage = kIsSplit ? SplitF32::kMmas : kChunks / 2;

  // One ldmatrix loads the A fragment of a slab, or the B fragments of 16 tokens.
  struct Addresses {
    LaneAddress<decltype(Stage::w)> w;
    LaneAddress<decltype(Stage::x)> x;

    __device__ __forceinline__ Addresses(const Stage& first, const Place& place, int lane = ptx::lane_index())
        : w(first.w, kIsTransposed ? 8 * (place.slice * kChunks + lane / 16) + lane % 8 : place.row + lane % 16,
            kIsTransposed ? place.row / 8 + lane / 8 % 2 : place.slice * kChunks + lane / 16),
          x(first.x, place.token + lane / 16 * 8 + lane % 8, place.slice * kChunks + lane / 8 % 2) {}
  };

  __device__ __forceinline__ void load(const Addresses& own, u32 stage, int index) {
    const int w_chunk = kIsSplit ? SplitF32::w_chunk(index) : 2 * index;
#pragma unroll
    for (int slab = 0; slab < Place::kSlabs; ++slab) {
      w_[slab] = kIsTransposed ? ptx::ldmatrix_x4_trans(own.w.at(stage, 8 * w_chunk, 2 * slab))
                               : ptx::ldmatrix_x4(own.w.at(stage, slab * kMmaRows, w_chunk));
    }
#pragma unroll
    for (int i = 0; i < Place::kGroups / 2; ++i)
      x_[i] = ptx::ldmatrix_x4(own.x.at(stage, 16 * i, kIsSplit ? SplitF32::x_chunk(index) : 2 * index));
  }

  template <bool kWidens>
  __device__ __forceinline__ void multiply(typename Place::Accumulators& acc) const {
#pragma unroll
    for (int slab = 0; slab < Place::kSlabs; ++slab) {
#pragma unroll
      for (int turn = 0; turn < Place::kGroups; ++turn) {
        const int group = slab % 2 == 0 ? turn : Place::kGroups - 1 - turn;  // Neighbours then share an operand.
        const uint4& x = x_[group / 2];
        mma<kWidens>(acc[slab][group], w_[slab], group % 2 == 0 ? x.x : x.z, group % 2 == 0 ? x.y : x.w);
      }
    }
  }

 private:
  template <bool kWidens>
  static __device__ __forceinline__ void mma(float4& acc, const uint4& w, u32 x0, u32 x1) {
    if constexpr (!OperandKinds<W, X>::kScaled) {
      ptx::mma<Arch, X>(acc, w, x0, x1);
    } else if constexpr (kIsSplit) {
      ptx::mma<Arch, F16>(acc, w, x0, x1);
    } else if constexpr (kIsSame<W, RowInt8>) {
      ptx::mma_int8<Arch>(acc, w, x0, x1);
    } else {
      ptx::mma_fp8<Arch, kWidens, kIsSame<W, Fp8E5m2>, kIsSame<X, Fp8E5m2>>(acc, w, x0, x1);
    }
  }

  uint4 w_[Place::kSlabs];
  uint4 x_[Place::kGroups / 2];
};

// A warp's sums. Scaled operands go to partial sums first, which are then promoted to the f32 accumulators. For floats
// that happens after every k-tile, since the tensor cores truncate their sums. For int8 it happens only before int32
// could overflow, and a tile without the registers for it takes no such K.
template <class Arch, class W, class X, MatmulTile kTile>
class WarpSums {
  using Place = WarpPlace<kTile>;
  static constexpr bool kScaled = OperandKinds<W, X>::kScaled;
  static constexpr bool kIsInt8 = kIsSame<W, RowInt8>;
  static constexpr bool kPromotes = kScaled && can_promote(kTile);
  static constexpr bool kScalesMayChange = kIsOneOf<W, Fp8E4m3, Fp8E5m2>;
  static_assert(!kScaled || kIsInt8 || (kPromotes && 2 * kTile.columns_per_step == kKTileBytes * kTile.k_slices),
                "floats are promoted after every k-tile");

 public:
  typename Place::Accumulators acc = {};

  __device__ __forceinline__ WarpSums(const MatmulArguments& args, const WorkTile& tile, const Place& place)
      : args_(args), tile_(tile), place_(place), changing_(args, tile, place) {}

  // What the mma adds to. For int8 those are the bits of integers.
  __device__ __forceinline__ typename Place::Accumulators& target() { return kPromotes ? partials_ : acc; }

  __device__ __forceinline__ void begin_step(int step) {
    if (kPromotes && !kIsInt8) for_each([&](int slab, int group) { partials_[slab][group] = {}; });
    if (kScalesMayChange && args_.scale_per_k_tile)
      changing_.load(min(step * kTile.k_slices + place_.slice, static_cast<int>(args_.columns - 1) / kKTileBytes));
  }

  __device__ __forceinline__ void end_step(int step) {
    constexpr int kStepsInInt32 = (1 << 16) / (2 * kTile.columns_per_step);  // A product is at most 2^14.
    if (kScalesMayChange && args_.scale_per_k_tile) {
      changing_.for_each(args_.scale_factor, [&](int slab, int group, const float4& scales) {
        acc[slab][group] = acc[slab][group] + partials_[slab][group] * scales;
      });
    } else if (kPromotes && (!kIsInt8 || step % kStepsInInt32 == kStepsInInt32 - 1)) {
      promote();
    }
  }

  __device__ __forceinline__ void finish() {
    if (kIsInt8 && kPromotes) promote();
    if (kIsInt8 && !kPromotes) for_each([&](int slab, int group) { acc[slab][group] = widened(acc[slab][group]); });
    // A GPU without bf16 takes it as scaled copies in f16.
    if (kScaled ? args_.scale_per_k_tile : Arch::kBf16 || Arch::kMmaDepth == 0 || args_.x_scales.values == nullptr)
      return;
    Scales scales(args_, tile_, place_);
    scales.load(0);
    const float unit = kScaled ? 1 : args_.scale_factor;  // With that, two tiny scales could underflow.
    scales.for_each(kScaled ? args_.scale_factor : 1,
                    [&](int slab, int group, const float4& own) { acc[slab][group] = acc[slab][group] * unit * own; });
  }

 private:
  struct Scales {
    TokenScales<kTile> tokens;
    LaneScales<kTile.warp_rows> rows;

    __device__ __forceinline__ Scales(const MatmulArguments& args, const WorkTile& tile, const Place& place)
        : tokens(args, tile, place), rows(args.w_scales, tile.first_weight_row(args), place.row, tile.rows - 1) {}

    __device__ __forceinline__ void load(int k_tile) {
      tokens.load(k_tile);
      rows.load(k_tile);
    }

    template <class Visitor>
    __device__ __forceinline__ void for_each(float factor, const Visitor& visit) const {
      const auto scale = [&](int eight) { return rows.at(eight, ptx::lane_index() / 4) * factor; };
      float2 own[Place::kSlabs];
#pragma unroll
      for (int slab = 0; slab < Place::kSlabs; ++slab) own[slab] = {scale(slab * kMmaRows), scale(slab * kMmaRows + 8)};
      tokens.for_each_fragment(own, visit);
    }
  };

  template <class Visitor>
  static __device__ __forceinline__ void for_each(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < Place::kSlabs * Place::kGroups; ++i) visit(i % Place::kSlabs, i / Place::kSlabs);
  }

  static __device__ __forceinline__ float4 widened(const float4& sums) {
    const auto one = [](float sum) {
      if (kIsInt8) return static_cast<float>(static_cast<int>(bits_of(sum)));
      return kIsSame<X, SplitF32> ? sum * SplitF32::kUnitOfProduct : sum;
    };
    return {one(sums.x), one(sums.y), one(sums.z), one(sums.w)};
  }

  __device__ __forceinline__ void promote() {
    for_each([&](int slab, int group) {
      acc[slab][group] = acc[slab][group] + widened(partials_[slab][group]);
      partials_[slab][group] = {};
    });
  }

  const MatmulArguments& args_;
  const WorkTile& tile_;
  const Place& place_;
  Scales changing_;
  typename Place::Accumulators partials_ = {};
};

// The block's stages. One is read while the one before it is refilled. Past the block's last step they get zeros.
template <class Arch, class W, class X, MatmulTile kTile>
class Pipeline {
  using Shared = WarpTilesShared<W, kTile>;
  using Stage = typename Shared::Stage;
  using WCopier = TileCopier<Arch, kTile.threads(), decltype(Stage::w), Shared::kTransposed>;
  using XCopier = TileCopier<Arch, kTile.threads(), decltype(Stage::x)>;
  static constexpr int kValueBytes = OperandKinds<W, X>::kValueBytes;
  static constexpr int kStepBytes = 2 * kTile.columns_per_step;
  static_assert(Arch::kAsyncCopy || kTile.stages == 2, "registers hold one stage");

 public:
  // It starts all stages but one, and waits for the first.
  __device__ __forceinline__ Pipeline(const MatmulArguments& args, const BlockWork& work, Shared& shared)
      : args_(args),
        work_(work),
        stages_(shared.stages),
        w_(w_from(work.first_step), stages_[0].w),
        x_(x_from(work.first_step), stages_[0].x),
        ragged_step_((w_from(0).bytes | x_from(0).bytes) % 16 != 0 ? work.end_step - 1 : -1) {
#pragma unroll 1
    for (free_ = 0; free_ < (kTile.stages - 1) * sizeof(Stage); free_ += sizeof(Stage)) {
      fetch();
      store();
    }
    wait_for(work.first_step);
  }

  // In bytes from the first stage.
  [[nodiscard]] __device__ __forceinline__ u32 offset() const { return offset_; }
  [[nodiscard]] __device__ __forceinline__ Stage& stage() const {
    return *reinterpret_cast<Stage*>(reinterpret_cast<u8*>(stages_) + offset_);
  }

  __device__ __forceinline__ void fetch() {
    w_.fetch(free_, Shared::kTransposed ? kTile.columns_per_step : kStepBytes);
    x_.fetch(free_, kStepBytes);
    ptx::cp_async_commit_group<Arch>();
  }

  // After it that step's stage is complete, and every warp has finished with the one before.
  __device__ __forceinline__ void advance_to(int step) {
    store();
    free_ = offset_;
    offset_ = offset_ == (kTile.stages - 1) * sizeof(Stage) ? 0 : offset_ + sizeof(Stage);
    wait_for(step);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ CopiedMatrix rows_from(int step, const void* data, i64 pitch, i64 row,
                                                                  int rows) const {
    const int bytes = min(static_cast<int>(args_.columns) * kValueBytes, work_.end_step * kStepBytes);
    return CopiedMatrix{static_cast<const u8*>(data) + row * pitch, static_cast<u32>(pitch), rows, bytes}.from(
        0, step * kStepBytes);
  }
  [[nodiscard]] __device__ __forceinline__ CopiedMatrix x_from(int step) const {
    return rows_from(step, args_.x, args_.x_stride * kValueBytes, work_.tile.first_token, work_.tile.tokens);
  }
  [[nodiscard]] __device__ __forceinline__ CopiedMatrix w_from(int step) const {
    const WorkTile& tile = work_.tile;
    const u8* codes = args_.w.part<u8>(kCodes);
    if (!Shared::kTransposed) return rows_from(step, codes, args_.w_pitch, tile.first_weight_row(args_), tile.rows);
    return CopiedMatrix{codes + tile.expert * args_.columns * args_.w_pitch + 2 * tile.first_row,
                        static_cast<u32>(args_.w_pitch),
                        min(static_cast<int>(args_.columns), work_.end_step * kTile.columns_per_step), 2 * tile.rows}
        .from(step * kTile.columns_per_step, 0);
  }

  __device__ __forceinline__ void store() const {
    w_.store(free_);
    x_.store(free_);
  }
  __device__ __forceinline__ void wait_for(int step) const {
    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    if (step == ragged_step_) {
      WCopier::mend(w_from(step), stage().w);
      XCopier::mend(x_from(step), stage().x);
    }
    __syncthreads();
  }

  const MatmulArguments& args_;
  const BlockWork& work_;
  Stage* stages_;
  WCopier w_;
  XCopier x_;
  int ragged_step_;  // The last, if rows end inside a chunk.
  u32 offset_ = 0;
  u32 free_;
};

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Shared = WarpTilesShared<W, kTile>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  ptx::griddep_wait<Arch>();
  const BlockWork work(args, blockIdx.x);
  if (work.tile.tokens == 0) return;
  const WarpPlace<kTile> place;
  Pipeline<Arch, W, X, kTile> pipeline(args.matmul, work, shared);
  WarpSums<Arch, W, X, kTile> sums(args.matmul, work.tile, place);

  // Mainloop. The barrier comes before a step's last mma, which covers the loads of the next step's first.
  using Operands = Fragments<Arch, W, X, kTile>;
  const typename Operands::Addresses addresses(shared.stages[0], place);
  Operands fragments[2];
  if constexpr (Arch::kMmaDepth > 0) fragments[0].load(addresses, 0, 0);
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step) {
    sums.begin_step(step);
    pipeline.fetch();
    if constexpr (Arch::kMmaDepth == 0) {
      static_assert(kTile.k_slices == 1, "a warp takes a whole stage");
      simt_mma<Arch, W, X, 2 * kTile.columns_per_step / 16>(pipeline.stage(), place.row, place.token, sums.target());
      pipeline.advance_to(step + 1);
    } else {
      static_assert(Operands::kInStage % 2 == 0, "the fragments take turns");
#pragma unroll
      for (int i = 0; i < Operands::kInStage; ++i) {
        if (i + 1 == Operands::kInStage) pipeline.advance_to(step + 1);
        fragments[(i + 1) % 2].load(addresses, pipeline.offset(), (i + 1) % Operands::kInStage);
        // An f32 output would show the FP8 tensor cores' rounding, so it takes the f16 mma.
        if (Arch::kFp8Mma && kIsOneOf<W, Fp8E4m3, Fp8E5m2> && args.matmul.y_dtype == F32::kDtype) {
          fragments[i % 2].template multiply<true>(sums.target());
        } else {
          fragments[i % 2].template multiply<false>(sums.target());
        }
      }
    }
    sums.end_step(step);
  }
  sums.finish();
  warp_epilogue<Arch>(args, work, place, sums.acc, shared.epilogue);
}

}  // namespace kernlet::kernels::matmul_warp_tiles
