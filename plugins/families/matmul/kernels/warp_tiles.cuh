// Matmul by plain weights, or of two 8-bit operands, on mma or the ordinary cores. A block takes one tile, and each of
// its warps 32 rows of weights by up to 64 tokens. All threads fill a ring of stages.
#pragma once

#include "plugins/families/matmul/kernels/box_copier.cuh"
#include "plugins/families/matmul/kernels/lane_products.cuh"
#include "plugins/families/matmul/kernels/output.cuh"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::matmul_warp_tiles {

using Arguments = MatmulArguments;

// A warp's part of the tile.
template <class Arch, class W, class X, MatmulTile kTile>
class WarpProduct {
  using Stage = typename WarpTilesShared<W, kTile>::Stage;
  static constexpr bool kScaled = OperandKinds<W, X>::kScaled;
  static constexpr int kRowWarps = kTile.rows / kWarpRows;
  static constexpr int kTokens = kTile.tokens * kRowWarps / kTile.warps;
  static constexpr int kSlabs = kWarpRows / kMmaRows;
  static_assert(kTokens % 16 == 0, "x is read 16 tokens at a time");
  static_assert(!kScaled || 2 * kTile.columns == kKTileBytes, "scales may change with every box");

 public:
  __device__ __forceinline__ WarpProduct(const Arguments& a, const BlockPart& part) : a_(a), part_(part) {}

  // Integers are exact for as long as they cannot overflow. FP8 products are added with few bits, so their sums move
  // on after every box.
  __device__ __forceinline__ void add(const Stage& stage, int box, bool is_last) {
    constexpr int kBoxesInInt32 = 512;
    if constexpr (!kScaled) {
      multiply<false>(stage, sums_);
    } else {
      if (Arch::kFp8Mma && !kIsSame<W, RowInt8> && a_.y_dtype == F32::kDtype) {
        multiply<true>(stage, parts_);
      } else {
        multiply<false>(stage, parts_);
      }
      if (a_.scale_per_box) {
        for_each_sum([&](float& sum, float& part, int token, int row) { sum += take(part) * scale(token, row, box); });
        return;
      }
      if (!kIsSame<W, RowInt8> || is_last || box % kBoxesInInt32 == kBoxesInInt32 - 1)
        for_each_sum([&](float& sum, float& part, int, int) { sum += take(part); });
      if (is_last) for_each_sum([&](float& sum, float&, int token, int row) { sum *= scale(token, row, box); });
    }
  }

  // Eight tokens at a time turn in shared memory, so that the warp writes neighbours.
  __device__ __forceinline__ void write(float (&turned)[8][kWarpRows + 4]) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) spread(turned, slab * kMmaRows, sums_[slab][group]);
      __syncwarp();
      write_turned(a_, part_, turned, token_ + group * 8, row_ + lane % 8 * 4);
    }
  }

 private:
  using Sums = float4[kSlabs][kTokens / 8];

  static __device__ __noinline__ void write_turned(const Arguments& a, BlockPart part,
                                                   const float (&turned)[8][kWarpRows + 4], int token, int row) {
#pragma unroll 1
    for (int i = ptx::lane_index() / 8; i < 8 && token + i < part.tokens; i += 4)
      finish_four<Arch>(a, part, token + i, row, reinterpret_cast<const float4*>(turned[i])[ptx::lane_index() % 8]);
  }

  template <bool kWidens>
  __device__ __forceinline__ void multiply(const Stage& stage, Sums& sums) const
    requires(Arch::kMmaDepth == 0)
  {
    multiply_by_lanes<Arch, W, X, kTile.columns / 8>(stage, row_, token_, sums);
  }

  template <bool kWidens>
  __device__ __forceinline__ void multiply(const Stage& stage, Sums& sums) const
    requires(Arch::kMmaDepth > 0)
  {
    const int lane = ptx::lane_index();
    const auto piece_of = [](const auto& box, int row, int piece) { return box.pieces[box.place_of(row, piece)]; };
#pragma unroll
    for (int piece = 0; piece < kTile.columns / 8; piece += 2) {
      uint4 w[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int row = row_ + slab * kMmaRows;
        if constexpr (kIsSame<W, Transposed>) {
          w[slab] =
              ptx::ldmatrix_x4_trans(piece_of(stage.w, (piece + lane / 16) * 8 + lane % 8, row / 8 + lane / 8 % 2));
        } else {
          w[slab] = ptx::ldmatrix_x4(piece_of(stage.w, row + lane % 16, piece + lane / 16));
        }
      }
#pragma unroll
      for (int group = 0; group < kTokens / 8; group += 2) {
        const uint4 x =
            ptx::ldmatrix_x4(piece_of(stage.x, token_ + (group + lane / 16) * 8 + lane % 8, piece + lane / 8 % 2));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          multiply_add<kWidens>(sums[slab][group], w[slab], x.x, x.y);
          multiply_add<kWidens>(sums[slab][group + 1], w[slab], x.z, x.w);
        }
      }
    }
  }

  template <bool kWidens>
  static __device__ __forceinline__ void multiply_add(float4& sums, const uint4& w, u32 x0, u32 x1) {
    if constexpr (!kScaled) {
      ptx::mma<Arch, X>(sums, w, x0, x1);
    } else if constexpr (kIsSame<W, RowInt8>) {
      ptx::mma_int8<Arch>(sums, w, x0, x1);
    } else {
      ptx::mma_fp8<Arch, kWidens, kIsSame<W, Fp8E5m2>, kIsSame<X, Fp8E5m2>>(sums, w, x0, x1);
    }
  }

  // Empties a partial sum.
  static __device__ __forceinline__ float take(float& part) {
    const float value = kIsSame<W, RowInt8> ? static_cast<float>(static_cast<int>(bits_of(part))) : part;
    part = 0;
    return value;
  }

  [[nodiscard]] __device__ __forceinline__ float scale(int token, int row, int box) const {
    const auto own_token = static_cast<u32>(part_.first_token) + min(token, part_.tokens - 1);
    const auto own_row = static_cast<u32>(part_.first_weight_row(a_)) + min(row, part_.rows - 1);
    return __ldg(a_.x_scales.at(own_token, box)) * (__ldg(a_.w_scales.at(own_row, box)) * a_.scale_factor);
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_sum(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < kSlabs * kTokens / 8; ++i) {
      float4& sum = sums_[i % kSlabs][i / kSlabs];
      float4& part = parts_[i % kSlabs][i / kSlabs];
      const int token = token_ + i / kSlabs * 8 + ptx::lane_index() % 4 * 2;
      const int row = row_ + i % kSlabs * kMmaRows + ptx::lane_index() / 4;
      visit(sum.x, part.x, token, row);
      visit(sum.y, part.y, token + 1, row);
      visit(sum.z, part.z, token, row + 8);
      visit(sum.w, part.w, token + 1, row + 8);
    }
  }

  const Arguments& a_;
  const BlockPart& part_;
  int row_ = ptx::warp_index() % kRowWarps * kWarpRows;
  int token_ = ptx::warp_index() / kRowWarps * kTokens;
  Sums sums_ = {};
  Sums parts_ = {};  // Not yet scaled. For int8, the bits of integers.
};

template <class Arch, class W, class X, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = WarpTilesShared<W, kTile>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  static_assert(Arch::kAsyncCopy || kTile.stages == 2, "registers hold one stage");
  constexpr int kValueBytes = OperandKinds<W, X>::kScaled ? 1 : 2;
  constexpr int kStageBytes = 2 * kTile.columns;
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const BlockPart part = BlockPart::of_block(a, blockIdx.x, kTile.tokens);
  if (part.tokens == 0) return;

  const int columns = static_cast<int>(a.columns);
  const int bytes = columns * kValueBytes;
  const u8* weights = a.w.part<u8>(kCodes);
  using WCopier = BoxCopier<Arch, kTile.threads(), decltype(Shared::Stage::w)>;
  using XCopier = BoxCopier<Arch, kTile.threads(), decltype(Shared::Stage::x)>;
  const WCopier w = Shared::kTurns
                        ? WCopier(weights + part.expert * a.columns * a.w_pitch + 2 * part.first_row, a.w_pitch,
                                  columns, 2 * part.rows)
                        : WCopier(weights + part.first_weight_row(a) * a.w_pitch, a.w_pitch, part.rows, bytes);
  const XCopier x(static_cast<const u8*>(a.x) + part.first_token * a.x_stride * kValueBytes, a.x_stride * kValueBytes,
                  part.tokens, bytes);
  typename WCopier::Held held_w;
  typename XCopier::Held held_x;

  int next_byte = 0;
  const auto start_copies = [&](int stage) {
    w.start(shared.stages[stage].w, Shared::kTurns ? next_byte / 2 : 0, Shared::kTurns ? 0 : next_byte, held_w);
    x.start(shared.stages[stage].x, 0, next_byte, held_x);
    ptx::cp_async_commit_group<Arch>();
    next_byte += kStageBytes;
  };
  const auto land_copies = [&](int stage) {
    w.land(shared.stages[stage].w, held_w);
    x.land(shared.stages[stage].x, held_x);
  };
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages - 1; ++stage) {
    start_copies(stage);
    land_copies(stage);
  }

  WarpProduct<Arch, W, X, kTile> product(a, part);
  int stage = 0;
  int free_stage = kTile.stages - 1;
#pragma unroll 1
  for (int byte = 0; byte < bytes; byte += kStageBytes) {
    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    __syncthreads();
    start_copies(free_stage);
    product.add(shared.stages[stage], byte / kStageBytes, byte + kStageBytes >= bytes);
    land_copies(free_stage);
    free_stage = stage;
    stage = stage + 1 == kTile.stages ? 0 : stage + 1;
  }
  ptx::cp_async_wait_group<Arch, 0>();
  __syncthreads();
  product.write(shared.turned[ptx::warp_index()]);
}

}  // namespace kernlet::kernels::matmul_warp_tiles
