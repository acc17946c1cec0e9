// The tiled product before Hopper: of an expanded panel, or of 2:4 on the sparse tensor cores.
//
// The block fills a ring of stages together. A warp takes 32 rows of b, and its share of the rows of a.
#pragma once

#include "plugins/families/sparse/kernels/panel.cuh"
#include "plugins/kernels/ptx/sparse_mma.cuh"

namespace kernlet::kernels::spmm_warp_tiles {

using Arguments = PanelArguments;

constexpr int kWarpColumns = 32;

// Eight neighbouring rows have the same chunk in different banks.
template <int kRowBytes>
__device__ __forceinline__ uint4* chunk_of(u8* rows, int row, int chunk) {
  constexpr int kChunks = kRowBytes / kChunkBytes;
  return reinterpret_cast<uint4*>(rows) + row * kChunks + (chunk ^ (row * kChunks / 8 % kChunks));
}

template <class Arch, int kRows, int kRowBytes, SparseTile kTile>
__device__ __forceinline__ void copy_rows(u8* to, const Lines& from, int first_row, int step) {
  constexpr int kChunks = kRowBytes / kChunkBytes;
  static_assert(kRows * kChunks % kTile.threads() == 0, "the threads share the chunks evenly");
  const int chunk = static_cast<int>(threadIdx.x) % kChunks;
  const int byte = step * kRowBytes + chunk * kChunkBytes;
#pragma unroll
  for (int pass = 0; pass < kRows * kChunks / kTile.threads(); ++pass) {
    const int row = (pass * kTile.threads() + static_cast<int>(threadIdx.x)) / kChunks;
    ptx::cp_async_cg_16<Arch>(chunk_of<kRowBytes>(to, row, chunk), from.data + (first_row + row) * from.pitch + byte,
                              first_row + row < from.count && byte < from.bytes);
  }
}

template <class Arch, class A, class B, SparseTile kTile>
__device__ __forceinline__ void fill(PanelStage<A, B, kTile>& stage, const Arguments& a, int row, int column,
                                     int step) {
  using Stage = PanelStage<A, B, kTile>;
  copy_rows<Arch, kTile.rows, Stage::kRowBytes, kTile>(stage.a(0), a.a, row, step);
  copy_rows<Arch, kTile.tokens, kKTileBytes, kTile>(stage.b, a.b, column, step);
  if constexpr (Stage::kIsSparse) {
    static_assert(Stage::kPlaceBytes <= kTile.threads() * kChunkBytes, "a thread for each chunk");
    const int word = static_cast<int>(threadIdx.x) * 4;
    const int block = row / kMmaRows + word / Stage::kWords;
    if (word * 4 < Stage::kPlaceBytes)
      ptx::cp_async_cg_16<Arch>(reinterpret_cast<uint4*>(stage.places(0) + word),
                                a.places + block * a.slots + step * Stage::kWords + word % Stage::kWords,
                                block * kMmaRows < a.a.count);
  }
}

// One half of a step: 64 bytes of b.
template <class Arch, int kHalf, bool kASign, bool kBSign, class A, class B, SparseTile kTile, int kSlabs>
__device__ __forceinline__ void multiply_half(PanelStage<A, B, kTile>& stage, int row, int column,
                                              const uint2 (&places)[kSlabs], float4 (&sums)[kSlabs][4]) {
  using Stage = PanelStage<A, B, kTile>;
  const int lane = ptx::lane_index();
  uint4 of_b[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    of_b[i] = ptx::ldmatrix_x4(chunk_of<kKTileBytes>(stage.b, column + 8 * i + lane % 8, 4 * kHalf + lane / 8));
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    constexpr int kTurns = Stage::kIsSparse ? 1 : 2;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const uint4 of_a = ptx::ldmatrix_x4(chunk_of<Stage::kRowBytes>(stage.a(0), row + slab * kMmaRows + lane % 16,
                                                                     2 * (kHalf * kTurns + turn) + lane / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 words = turn == 0 ? uint2{of_b[i].x, of_b[i].y} : uint2{of_b[i].z, of_b[i].w};
        if constexpr (Stage::kIsSparse) {
          ptx::mma_sp<B, kHalf, kASign, kBSign>(sums[slab][i], of_a, of_b[i],
                                                kHalf == 0 ? places[slab].x : places[slab].y);
        } else if constexpr (sparse::is_integer(B::kDtype)) {
          ptx::mma_int8<Arch, kASign, kBSign>(sums[slab][i], of_a, words.x, words.y);
        } else {
          ptx::mma<Arch, B>(sums[slab][i], of_a, words.x, words.y);
        }
      }
    }
  }
}

template <class Arch, class A, class B, SparseTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = WarpPanelShared<A, B, kTile>;
  using Sum = SumOf<B, B>;
  constexpr int kAcross = kTile.tokens / kWarpColumns;
  constexpr int kSlabs = kTile.rows / kMmaRows / (kTile.warps / kAcross);
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  auto& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const TileIndex tile(a, blockIdx.x);
  const int first_row = static_cast<int>(tile.row) * kTile.rows;
  const int first_column = static_cast<int>(tile.column) * kTile.tokens;
  const int warp = ptx::warp_index();
  const int row = warp / kAcross * kSlabs * kMmaRows;
  const int column = warp % kAcross * kWarpColumns;
  ptx::griddep_wait<Arch>();

  sparse::Fault fault;
  bool are_sound = true;
  float4 sums[kSlabs][4];
#pragma unroll
  for (int i = 0; i < 4 * kSlabs; ++i) sums[i / 4][i % 4] = {0, 0, 0, 0};
#pragma unroll 1
  for (int step = 1 - kTile.stages; step < a.steps; ++step) {
    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    __syncthreads();
    if (const int next = step + kTile.stages - 1; next < a.steps)
      fill<Arch>(shared.ring[next % kTile.stages], a, first_row, first_column, next);
    ptx::cp_async_commit_group<Arch>();
    if (step < 0) continue;
    auto& stage = shared.ring[step % kTile.stages];
    uint2 places[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs && kIsSame<A, TwoOfFour>; ++slab)
      places[slab] = load_places<B>(stage.places(row + slab * kMmaRows), are_sound);
    with_signs<B>(a.a.is_signed, a.b.is_signed, [&]<bool kASign, bool kBSign> {
      multiply_half<Arch, 0, kASign, kBSign>(stage, row, column, places, sums);
      multiply_half<Arch, 1, kASign, kBSign>(stage, row, column, places, sums);
    });
  }
  __syncthreads();

  // The first slab goes out, and the others move up.
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    const auto sum_of = [&](int i) {
      const float4& four = sums[0][i / 4];
      const float sum = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
      return sparse::kIsExact<Sum> ? static_cast<Sum>(static_cast<int>(bits_of(sum))) : static_cast<Sum>(sum);
    };
    write_fragments<Arch, B, kWarpColumns>(a, shared.patches[warp], first_row + row + slab * kMmaRows,
                                           first_column + column, sum_of, fault);
    if (__all_sync(ptx::kFullMask, are_sound ? 1 : 0) == 0)
      find_faulty_places(a, first_row + row + slab * kMmaRows, first_column + column, kWarpColumns, fault);
#pragma unroll
    for (int i = 4; i < 4 * kSlabs; ++i) sums[i / 4 - 1][i % 4] = sums[i / 4][i % 4];
  }
  report_if_any(a.report, fault);
}

}  // namespace kernlet::kernels::spmm_warp_tiles

// For SDDMM it makes the whole product, which is then sampled.
namespace kernlet::kernels {
namespace sddmm_warp_tiles = spmm_warp_tiles;
}  // namespace kernlet::kernels
