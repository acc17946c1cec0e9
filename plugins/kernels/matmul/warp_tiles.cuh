// Matmul by dense weights on the mma of Turing, Ampere and Ada. A block takes one tile, and each of its warps 32 rows
// of weights by up to 64 tokens. All threads fill a ring of stages: with cp.async where there is one, and otherwise
// through registers, which are loaded before a stage is multiplied and stored after.
#pragma once

#include "plugins/kernels/matmul/warp_tiles_layout.hpp"
#include "plugins/kernels/ptx/mma.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::matmul_warp_tiles {

using Arguments = MatmulArguments;

// Piece `piece` of 16 bytes, moved within its row so that eight rows of one piece fall in different banks.
template <Tile kTile>
__device__ __forceinline__ int place_of(int row, int piece) {
  constexpr int kPieces = kTile.columns / 8;
  return row * kPieces + (piece ^ (row * kPieces / 8 % kPieces));
}

// A thread's share of the copies of one operand, which has kRows rows in the tile.
template <class Arch, Tile kTile, int kRows>
class Copier {
  static constexpr int kPieces = kTile.columns / 8;
  static constexpr int kRowsAtOnce = kTile.threads() / kPieces;
  static constexpr int kRounds = divide_up(kRows, kRowsAtOnce);

 public:
  __device__ __forceinline__ Copier(const void* matrix, i64 first_row, i64 stride, int rows)
      : from_(static_cast<const u16*>(matrix) + (first_row + row()) * stride + piece() * 8),
        stride_(stride),
        rows_(rows) {}

  __device__ __forceinline__ void start(uint4* to, int column, int columns) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int own = row() + round * kRowsAtOnce;
      const u16* from = from_ + round * kRowsAtOnce * stride_ + column;
      const bool inside = own < rows_ && column + piece() * 8 < columns;
      if constexpr (Arch::kAsyncCopy) {
        if (kRows % kRowsAtOnce == 0 || own < kRows)
          ptx::copy_16<Arch>(to + place_of<kTile>(own, piece()), from, inside);
      } else {
        held_[round] = ptx::load_or_zero(from, inside);
      }
    }
  }

  __device__ __forceinline__ void finish(uint4* to) const {
#pragma unroll
    for (int round = 0; round < (Arch::kAsyncCopy ? 0 : kRounds); ++round) {
      const int own = row() + round * kRowsAtOnce;
      if (kRows % kRowsAtOnce == 0 || own < kRows) to[place_of<kTile>(own, piece())] = held_[round];
    }
  }

 private:
  static __device__ __forceinline__ int row() { return threadIdx.x / kPieces; }
  static __device__ __forceinline__ int piece() { return threadIdx.x % kPieces; }

  const u16* from_;
  i64 stride_;
  int rows_;
  uint4 held_[kRounds];
};

// A warp's part of the tile.
template <class Arch, class T, Tile kTile>
struct WarpProduct {
  static constexpr int kRowWarps = kTile.rows / kWarpRows;
  static constexpr int kTokens = kTile.tokens * kRowWarps / kTile.warps;
  static constexpr int kSlabs = kWarpRows / 16;
  static_assert(kTokens % 16 == 0, "x is read 16 tokens at a time");

  int row = ptx::warp_index() % kRowWarps * kWarpRows;
  int token = ptx::warp_index() / kRowWarps * kTokens;
  float4 sums[kSlabs][kTokens / 8] = {};

  __device__ __forceinline__ void add(const typename WarpTilesShared<kTile>::Stage& stage) {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int piece = 0; piece < kTile.columns / 8; piece += 2) {
      uint4 w[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        w[slab] = ptx::load_matrices(pieces(stage.w) + place_of<kTile>(row + slab * 16 + lane % 16, piece + lane / 16));
      }
#pragma unroll
      for (int group = 0; group < kTokens / 8; group += 2) {
        const uint4 x = ptx::load_matrices(
            pieces(stage.x) + place_of<kTile>(token + group * 8 + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          ptx::mma<Arch, T>(sums[slab][group], w[slab], x.x, x.y);
          ptx::mma<Arch, T>(sums[slab][group + 1], w[slab], x.z, x.w);
        }
      }
    }
  }

  // Eight tokens at a time turn in shared memory, so that a lane writes each row and the warp writes neighbours.
  __device__ __forceinline__ void write(const Arguments& a, const BlockPart& part,
                                        float (&turned)[8][kWarpRows + 4]) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float* even = &turned[lane % 4 * 2][slab * 16 + lane / 4];
        float* odd = &turned[lane % 4 * 2 + 1][slab * 16 + lane / 4];
        even[0] = sums[slab][group].x;
        odd[0] = sums[slab][group].y;
        even[8] = sums[slab][group].z;
        odd[8] = sums[slab][group].w;
      }
      __syncwarp();
      const int first = token + group * 8;
#pragma unroll 1
      for (int i = 0; i < 8 && first + i < part.tokens && row + lane < part.rows; ++i) {
        a.finish(part.first_token + first + i, part.first_row + row + lane, turned[i][lane]);
      }
    }
  }

  static __device__ __forceinline__ const uint4* pieces(const void* values) {
    return static_cast<const uint4*>(values);
  }
};

template <class Arch, class Format, class T, Tile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = WarpTilesShared<kTile>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  static_assert(Arch::kAsyncCopy || kTile.stages == 2, "registers hold one stage");
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const BlockPart part(a, blockIdx.x, kTile.tokens);
  const int columns = static_cast<int>(a.columns);
  Copier<Arch, kTile, kTile.rows> w(a.w.parts[kCodes], part.first_row, a.columns, part.rows);
  Copier<Arch, kTile, kTile.tokens> x(a.x, part.first_token, a.x_stride, part.tokens);

  // Past the end of K these copy zeros.
  int next_column = 0;
  const auto start_copies = [&](int stage) {
    w.start(reinterpret_cast<uint4*>(shared.stages[stage].w), next_column, columns);
    x.start(reinterpret_cast<uint4*>(shared.stages[stage].x), next_column, columns);
    ptx::commit_copies<Arch>();
    next_column += kTile.columns;
  };
  const auto finish_copies = [&](int stage) {
    w.finish(reinterpret_cast<uint4*>(shared.stages[stage].w));
    x.finish(reinterpret_cast<uint4*>(shared.stages[stage].x));
  };
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages - 1; ++stage) {
    start_copies(stage);
    finish_copies(stage);
  }

  WarpProduct<Arch, T, kTile> product;
  int stage = 0;
  int free_stage = kTile.stages - 1;
#pragma unroll 1
  for (int column = 0; column < columns; column += kTile.columns) {
    ptx::wait_for_copies<Arch, kTile.stages - 2>();
    __syncthreads();
    start_copies(free_stage);
    product.add(shared.stages[stage]);
    finish_copies(free_stage);
    free_stage = stage;
    stage = stage + 1 == kTile.stages ? 0 : stage + 1;
  }
  ptx::wait_for_copies<Arch, 0>();
  __syncthreads();
  product.write(a, part, shared.turned[ptx::warp_index()]);
}

}  // namespace kernlet::kernels::matmul_warp_tiles
