// The tiled product before Hopper, by mma: of an expanded panel, or of 2:4 on the sparse tensor cores.
//
// The whole block fills a multistage cp.async pipeline. A warp takes 32 rows of b, and kMTiles tiles of 16 rows of
// a.
#pragma once

#include "plugins/families/sparse/kernels/panel.cuh"
#include "plugins/kernels/ptx/sparse_mma.cuh"

namespace kernlet::kernels::spmm_warp_tiles {

using Arguments = PanelArguments;

constexpr int kWarpColumns = 32;

// The XOR swizzle, which puts the same chunk of eight neighbouring rows in different banks.
template <int kRowBytes>
__device__ __forceinline__ uint4* chunk_of(u8* rows, int row, int chunk) {
  constexpr int kChunks = kRowBytes / kChunkBytes;
  return reinterpret_cast<uint4*>(rows) + row * kChunks + (chunk ^ (row * kChunks / 8 % kChunks));
}

template <class Arch, int kRows, int kRowBytes, PanelTile kTile>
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

template <class Arch, class A, class B, PanelTile kTile>
__device__ __forceinline__ void load_stage(PanelStage<A, B, kTile>& stage, const Arguments& a, int row, int column,
                                           int step) {
  using Stage = PanelStage<A, B, kTile>;
  copy_rows<Arch, kTile.a_rows, Stage::kRowBytes, kTile>(stage.a(0), a.a, row, step);
  copy_rows<Arch, kTile.b_rows, kKTileBytes, kTile>(stage.b, a.b, column, step);
  if constexpr (Stage::kIsSparse) {
    static_assert(Stage::kMetadataBytes <= kTile.threads() * kChunkBytes, "a thread for each chunk");
    const int word = static_cast<int>(threadIdx.x) * 4;
    const int block = row / kMmaRows + word / Stage::kMetadataWords;
    if (word * 4 < Stage::kMetadataBytes)
      ptx::cp_async_cg_16<Arch>(
          reinterpret_cast<uint4*>(stage.metadata(0) + word),
          a.metadata + block * a.slots + step * Stage::kMetadataWords + word % Stage::kMetadataWords,
          block * kMmaRows < a.a.count);
  }
}

// Multiplies one half of a k-tile, which is 64 bytes of b: one sparse mma deep, or two dense ones.
template <class Arch, int kHalf, bool kASign, bool kBSign, class A, class B, PanelTile kTile, int kMTiles>
__device__ __forceinline__ void mma_half(PanelStage<A, B, kTile>& stage, int row, int column,
                                         const uint2 (&metadata)[kMTiles], float4 (&acc)[kMTiles][4]) {
  using Stage = PanelStage<A, B, kTile>;
  const int lane = ptx::lane_index();
  uint4 b_fragments[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    b_fragments[i] = ptx::ldmatrix_x4(chunk_of<kKTileBytes>(stage.b, column + 8 * i + lane % 8, 4 * kHalf + lane / 8));
#pragma unroll
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
    constexpr int kKSteps = Stage::kIsSparse ? 1 : 2;
#pragma unroll
    for (int k_step = 0; k_step < kKSteps; ++k_step) {
      const uint4 a_fragment = ptx::ldmatrix_x4(chunk_of<Stage::kRowBytes>(
          stage.a(0), row + m_tile * kMmaRows + lane % 16, 2 * (kHalf * kKSteps + k_step) + lane / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 words =
            k_step == 0 ? uint2{b_fragments[i].x, b_fragments[i].y} : uint2{b_fragments[i].z, b_fragments[i].w};
        if constexpr (Stage::kIsSparse) {
          ptx::mma_sp<B, kHalf, kASign, kBSign>(acc[m_tile][i], a_fragment, b_fragments[i],
                                                kHalf == 0 ? metadata[m_tile].x : metadata[m_tile].y);
        } else if constexpr (sparse::is_integer(B::kDtype)) {
          ptx::mma_int8<Arch, kASign, kBSign>(acc[m_tile][i], a_fragment, words.x, words.y);
        } else {
          ptx::mma<Arch, B>(acc[m_tile][i], a_fragment, words.x, words.y);
        }
      }
    }
  }
}

template <class Arch, class A, class B, PanelTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = WarpPanelShared<A, B, kTile>;
  using Acc = AccumulatorOf<B, B>;
  constexpr int kAcross = kTile.b_rows / kWarpColumns;
  constexpr int kMTiles = kTile.a_rows / kMmaRows / (kTile.warps / kAcross);
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  auto& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const TileIndex tile(a, blockIdx.x);
  const int first_row = static_cast<int>(tile.row) * kTile.a_rows;
  const int first_column = static_cast<int>(tile.column) * kTile.b_rows;
  const int warp = ptx::warp_index();
  const int row = warp / kAcross * kMTiles * kMmaRows;
  const int column = warp % kAcross * kWarpColumns;
  ptx::griddep_wait<Arch>();

  sparse::Fault fault;
  bool is_metadata_valid = true;
  float4 acc[kMTiles][4];
#pragma unroll
  for (int i = 0; i < 4 * kMTiles; ++i) acc[i / 4][i % 4] = {0, 0, 0, 0};

  // Mainloop. The negative steps are its prologue, which only fills the pipeline.
#pragma unroll 1
  for (int step = 1 - kTile.stages; step < a.k_tiles; ++step) {
    ptx::cp_async_wait_group<Arch, kTile.stages - 2>();
    __syncthreads();  // This step's stage has landed, and every warp has left the stage that is refilled next.
    if (const int next = step + kTile.stages - 1; next < a.k_tiles)
      load_stage<Arch>(shared.stages[next % kTile.stages], a, first_row, first_column, next);
    ptx::cp_async_commit_group<Arch>();
    if (step < 0) continue;
    auto& stage = shared.stages[step % kTile.stages];
    uint2 metadata[kMTiles];
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles && kIsSame<A, TwoOfFour>; ++m_tile)
      metadata[m_tile] = load_metadata<B>(stage.metadata(row + m_tile * kMmaRows), is_metadata_valid);
    with_signs<B>(a.a.is_signed, a.b.is_signed, [&]<bool kASign, bool kBSign> {
      mma_half<Arch, 0, kASign, kBSign>(stage, row, column, metadata, acc);
      mma_half<Arch, 1, kASign, kBSign>(stage, row, column, metadata, acc);
    });
  }
  __syncthreads();  // The epilogue overwrites the stages.

  // Epilogue. The accumulators shift down after each tile, so that the rolled loop indexes no register array.
#pragma unroll 1
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
    const auto acc_at = [&](int i) {
      const float4& four = acc[0][i / 4];
      const float sum = i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
      return sparse::kIsExact<Acc> ? static_cast<Acc>(static_cast<int>(bits_of(sum))) : static_cast<Acc>(sum);
    };
    panel_epilogue<Arch, B, kWarpColumns>(a, shared.staging[warp], first_row + row + m_tile * kMmaRows,
                                          first_column + column, acc_at, fault);
    if (__all_sync(ptx::kFullMask, is_metadata_valid ? 1 : 0) == 0)
      find_faulty_metadata(a, first_row + row + m_tile * kMmaRows, first_column + column, kWarpColumns, fault);
#pragma unroll
    for (int i = 4; i < 4 * kMTiles; ++i) acc[i / 4 - 1][i % 4] = acc[i / 4][i % 4];
  }
  report_if_any(a.report, fault);
}

}  // namespace kernlet::kernels::spmm_warp_tiles

// For SDDMM the same kernel computes the dense product, which sample_panel then samples.
namespace kernlet::kernels {
namespace sddmm_warp_tiles = spmm_warp_tiles;
}  // namespace kernlet::kernels
