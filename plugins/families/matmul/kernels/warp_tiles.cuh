// Matmul by plain weights, or of two 8-bit or split operands, on mma or the CUDA cores. A block takes one tile, and
// each of its warps 32 rows of weights by up to 64 tokens. All threads fill a multistage cp.async pipeline.
#pragma once

#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/families/matmul/kernels/simt_mma.cuh"
#include "plugins/families/matmul/kernels/tile_copier.cuh"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::matmul_warp_tiles {

using Arguments = MatmulArguments;

// A warp's part of the tile, with its accumulators.
template <class Arch, class W, class X, MatmulTile kTile>
class WarpMma {
  using Stage = typename WarpTilesShared<W, kTile>::Stage;
  static constexpr bool kScaled = OperandKinds<W, X>::kScaled;
  static constexpr bool kIsSplit = kIsSame<X, SplitF32>;
  static constexpr int kRowWarps = kTile.rows / kWarpRows;
  static constexpr int kTokens = kTile.tokens * kRowWarps / kTile.warps;
  static constexpr int kSlabs = kWarpRows / kMmaRows;
  static constexpr int kChunks = 2 * kTile.columns_per_step / 16;  // In a row of a stage.
  static_assert(kTokens % 16 == 0, "x is read 16 tokens at a time");
  static_assert(!kScaled || 2 * kTile.columns_per_step == kKTileBytes, "scales may change with every k-tile");

 public:
  __device__ __forceinline__ WarpMma(const Arguments& args, const WorkTile& tile) : args_(args), tile_(tile) {}

  // Multiplies one stage. Scaled operands go to partial sums first, which are then promoted to the f32 accumulators.
  // For floats that happens after every k-tile, since the tensor cores truncate their sums. For int8 it happens only
  // before int32 could overflow.
  __device__ __forceinline__ void accumulate(const Stage& stage, int k_tile, bool is_last) {
    constexpr int kKTilesInInt32 = 512;  // 2^16 products of at most 2^14.
    if constexpr (!kScaled) {
      multiply<false>(stage, acc_);
    } else {
      // An f32 output would show the FP8 tensor cores' rounding, so it takes the f16 mma.
      if (Arch::kFp8Mma && !kIsOneOf<W, RowInt8, Dense> && args_.y_dtype == F32::kDtype) {
        multiply<true>(stage, partials_);
      } else {
        multiply<false>(stage, partials_);
      }
      if (args_.scale_per_k_tile) {
        for_each_accumulator(
            [&](float& sum, float& partial, int token, int row) { sum += take(partial) * scale(token, row, k_tile); });
        return;
      }
      if (!kIsSame<W, RowInt8> || is_last || k_tile % kKTilesInInt32 == kKTilesInInt32 - 1)
        for_each_accumulator([&](float& sum, float& partial, int, int) { sum += take(partial); });
      if (is_last)
        for_each_accumulator([&](float& sum, float&, int token, int row) { sum *= scale(token, row, k_tile); });
    }
  }

  // Transposes eight tokens at a time through shared memory, so that the warp's stores are coalesced.
  __device__ __forceinline__ void epilogue(float (&transposed)[kMmaTokens][kWarpRows + kBankPadding]) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int group = 0; group < kTokens / kMmaTokens; ++group) {
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) store_transposed(transposed, slab * kMmaRows, acc_[slab][group]);
      __syncwarp();
      store_tokens(args_, tile_, transposed, token_ + group * kMmaTokens, row_ + lane % 8 * 4);
    }
  }

 private:
  using Accumulators = float4[kSlabs][kTokens / kMmaTokens];

  // Each eight lanes store a token's 32 rows, four rows for each lane.
  static __device__ __noinline__ void store_tokens(const Arguments& args, WorkTile tile,
                                                   const float (&transposed)[kMmaTokens][kWarpRows + kBankPadding],
                                                   int token, int row) {
#pragma unroll 1
    for (int i = ptx::lane_index() / 8; i < kMmaTokens && token + i < tile.tokens; i += 4)
      store_output_x4<Arch>(args, tile, token + i, row,
                            reinterpret_cast<const float4*>(transposed[i])[ptx::lane_index() % 8]);
  }

  template <bool kWidens>
  __device__ __forceinline__ void multiply(const Stage& stage, Accumulators& acc) const
    requires(Arch::kMmaDepth == 0)
  {
    simt_mma<Arch, W, X, kChunks>(stage, row_, token_, acc);
  }

  template <bool kWidens>
  __device__ __forceinline__ void multiply(const Stage& stage, Accumulators& acc) const
    requires(Arch::kMmaDepth > 0)
  {
    const int lane = ptx::lane_index();
    const auto chunk_of = [](const auto& from, int row, int chunk) { return from.chunks[from.swizzle(row, chunk)]; };
    // An mma takes two chunks of K. One ldmatrix loads the A fragment of a slab, or the B fragments of 16 tokens.
#pragma unroll
    for (int i = 0; i < (kIsSplit ? SplitF32::kMmas : kChunks / 2); ++i) {
      const int chunk = kIsSplit ? SplitF32::w_chunk(i) : 2 * i;
      const int x_chunk = kIsSplit ? SplitF32::x_chunk(i) : chunk;
      uint4 w[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int row = row_ + slab * kMmaRows;
        if constexpr (kIsSame<W, Transposed>) {
          w[slab] =
              ptx::ldmatrix_x4_trans(chunk_of(stage.w, (chunk + lane / 16) * 8 + lane % 8, row / 8 + lane / 8 % 2));
        } else {
          w[slab] = ptx::ldmatrix_x4(chunk_of(stage.w, row + lane % 16, chunk + lane / 16));
        }
      }
#pragma unroll
      for (int group = 0; group < kTokens / kMmaTokens; group += 2) {
        const uint4 x =
            ptx::ldmatrix_x4(chunk_of(stage.x, token_ + (group + lane / 16) * 8 + lane % 8, x_chunk + lane / 8 % 2));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma<kWidens>(acc[slab][group], w[slab], x.x, x.y);
          mma<kWidens>(acc[slab][group + 1], w[slab], x.z, x.w);
        }
      }
    }
  }

  template <bool kWidens>
  static __device__ __forceinline__ void mma(float4& acc, const uint4& w, u32 x0, u32 x1) {
    if constexpr (!kScaled) {
      ptx::mma<Arch, X>(acc, w, x0, x1);
    } else if constexpr (kIsSplit) {
      ptx::mma<Arch, F16>(acc, w, x0, x1);
    } else if constexpr (kIsSame<W, RowInt8>) {
      ptx::mma_int8<Arch>(acc, w, x0, x1);
    } else {
      ptx::mma_fp8<Arch, kWidens, kIsSame<W, Fp8E5m2>, kIsSame<X, Fp8E5m2>>(acc, w, x0, x1);
    }
  }

  // Returns a partial sum as f32, and resets it.
  static __device__ __forceinline__ float take(float& partial) {
    const float value = kIsSame<W, RowInt8> ? static_cast<float>(static_cast<int>(bits_of(partial))) : partial;
    partial = 0;
    return kIsSplit ? value * SplitF32::kUnitOfProduct : value;
  }

  [[nodiscard]] __device__ __forceinline__ float scale(int token, int row, int k_tile) const {
    const auto own_token = static_cast<u32>(tile_.first_token) + min(token, tile_.tokens - 1);
    const auto own_row = static_cast<u32>(tile_.first_weight_row(args_)) + min(row, tile_.rows - 1);
    return __ldg(args_.x_scales.at(own_token, k_tile)) *
           (__ldg(args_.w_scales.at(own_row, k_tile)) * args_.scale_factor);
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_accumulator(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < kSlabs * kTokens / kMmaTokens; ++i) {
      float4& sum = acc_[i % kSlabs][i / kSlabs];
      float4& partial = partials_[i % kSlabs][i / kSlabs];
      const int token = token_ + i / kSlabs * kMmaTokens + ptx::lane_index() % 4 * 2;
      const int row = row_ + i % kSlabs * kMmaRows + ptx::lane_index() / 4;
      visit(sum.x, partial.x, token, row);
      visit(sum.y, partial.y, token + 1, row);
      visit(sum.z, partial.z, token, row + 8);
      visit(sum.w, partial.w, token + 1, row + 8);
    }
  }

  const Arguments& args_;
  const WorkTile& tile_;
  // The warp's first row and token in the tile.
  int row_ = ptx::warp_index() % kRowWarps * kWarpRows;
  int token_ = ptx::warp_index() / kRowWarps * kTokens;
  Accumulators acc_ = {};
  Accumulators partials_ = {};  // These are not yet scaled. For int8 they hold the bits of integers.
};

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Shared = WarpTilesShared<W, kTile>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  static_assert(Arch::kAsyncCopy || kTile.stages == 2, "registers hold one stage");
  constexpr int kValueBytes = OperandKinds<W, X>::kValueBytes;
  constexpr int kStageBytes = 2 * kTile.columns_per_step;
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const WorkTile tile = WorkTile::of_block(args, blockIdx.x, kTile.tokens);
  if (tile.tokens == 0) return;

  const int columns = static_cast<int>(args.columns);
  const int bytes = columns * kValueBytes;
  const u8* weights = args.w.part<u8>(kCodes);
  using WCopier = TileCopier<Arch, kTile.threads(), decltype(Shared::Stage::w)>;
  using XCopier = TileCopier<Arch, kTile.threads(), decltype(Shared::Stage::x)>;
  const WCopier w = Shared::kTransposed
                        ? WCopier(weights + tile.expert * args.columns * args.w_pitch + 2 * tile.first_row,
                                  args.w_pitch, columns, 2 * tile.rows)
                        : WCopier(weights + tile.first_weight_row(args) * args.w_pitch, args.w_pitch, tile.rows, bytes);
  const XCopier x(static_cast<const u8*>(args.x) + tile.first_token * args.x_stride * kValueBytes,
                  args.x_stride * kValueBytes, tile.tokens, bytes);
  typename WCopier::Registers w_registers;
  typename XCopier::Registers x_registers;

  int next_byte = 0;
  const auto fetch_stage = [&](int stage) {
    w.fetch(shared.stages[stage].w, Shared::kTransposed ? next_byte / 2 : 0, Shared::kTransposed ? 0 : next_byte,
            w_registers);
    x.fetch(shared.stages[stage].x, 0, next_byte, x_registers);
    ptx::cp_async_commit_group<Arch>();
    next_byte += kStageBytes;
  };
  const auto store_stage = [&](int stage) {
    w.store(shared.stages[stage].w, w_registers);
    x.store(shared.stages[stage].x, x_registers);
  };

  // Prologue: start all stages but one.
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages - 1; ++stage) {
    fetch_stage(stage);
    store_stage(stage);
  }

  // Mainloop.
  WarpMma<Arch, W, X, kTile> warp_mma(args, tile);
  int stage = 0;
  int free_stage = kTile.stages - 1;
#pragma unroll 1
  for (int byte = 0; byte < bytes; byte += kStageBytes) {
    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    __syncthreads();  // `stage` is complete, and every warp has finished with `free_stage`.
    fetch_stage(free_stage);
    warp_mma.accumulate(shared.stages[stage], byte / kStageBytes, byte + kStageBytes >= bytes);
    store_stage(free_stage);
    free_stage = stage;
    stage = stage + 1 == kTile.stages ? 0 : stage + 1;
  }

  // Epilogue. It reuses the stages, so no copy may be in flight and no warp still reading.
  ptx::cp_async_wait_group<Arch, 0>();
  __syncthreads();
  warp_mma.epilogue(shared.epilogue[ptx::warp_index()]);
}

}  // namespace kernlet::kernels::matmul_warp_tiles
