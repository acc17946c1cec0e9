// The shared memory of the sparse kernels, which the host must size.
#pragma once

#include "plugins/families/sparse/kernels/arguments.hpp"

namespace kernlet::kernels {

// 16-bit integers are multiplied as two planes of bytes.
template <class T>
constexpr int kPlanes = T::kDtype == Integers<16>::kDtype ? 2 : 1;

// std::conditional, which device code cannot include.
template <bool kIsFirst, class First, class Second>
struct Chooser {
  using Type = First;
};
template <class First, class Second>
struct Chooser<false, First, Second> {
  using Type = Second;
};
template <bool kIsFirst, class First, class Second>
using Choice = typename Chooser<kIsFirst, First, Second>::Type;

// The planes of 16-bit integers add up to more than an int holds.
template <class A, class B>
using AccumulatorOf = Choice<sparse::is_integer(B::kDtype), Choice<kPlanes<A> * kPlanes<B> == 1, int, i64>, float>;

// The epilogue stages a warp's accumulators here, in the output's own order. The padding avoids bank conflicts.
template <class Acc, int kRows, int kColumns>
struct alignas(16) EpilogueTile {
  static constexpr int kRowPitch = kColumns + (kRows > 8 ? 8 : 4);
  static constexpr int kColumnPitch = kRows + (kRows > 8 ? 4 : 0);

  Acc values[greater(kRows * kRowPitch, kColumns* kColumnPitch)];

  KL_PORTABLE Acc& at(bool by_columns, int row, int column) {
    return values[by_columns ? column * kColumnPitch + row : row * kRowPitch + column];
  }
};

// One warp's shared memory in spmm_vectors. The epilogue reuses the pipeline's stages.
template <class A, class B, SpmmTile kTile>
union GatherShared {
  static constexpr int kChunks = kTile.column_bytes / kChunkBytes;
  static constexpr int kColumns = kTile.column_bytes * 8 / sparse::bits_in(B::kDtype);

  struct alignas(128) Stage {
    u8 rows[kWarpSize][kChunks][kChunkBytes];        // The gathered rows of b, one for each entry.
    u16 vectors[kWarpSize][sparse::kLongestVector];  // The entries' values, widened to 16 bits.
  };
  Stage stages[kTile.stages];
  EpilogueTile<AccumulatorOf<A, B>, sparse::kLongestVector, kColumns> staging;
};

// The shared memory of spmm_slabs. A stage is a slab's rows and then its zeros, in the 128-byte swizzle.
template <SlabTile kTile>
struct SlabShared {
  alignas(1024) u8 rows[kTile.rows][kKTileBytes];
  PipelineBarriers<kTile.most_stages> barriers[1];
};

// A warp of spmm_stream passes eight columns of b through its shared memory, and then keeps its tiles' sums there.
constexpr int kStreamPitch = 2 * StreamArguments::kWarpDepth + kChunkBytes;
constexpr int kLeastStreamBytes = 8 * kStreamPitch;

// One pipeline stage of a tiled product: a k-tile of b, and the part of a that multiplies it. The 128-byte swizzle
// repeats every 1024 bytes.
template <class A, class B, PanelTile kTile>
struct alignas(1024) PanelStage {
  static constexpr bool kIsSparse = kIsSame<A, TwoOfFour>;
  static constexpr int kRowBytes = kIsSparse ? kKTileBytes / 2 : kKTileBytes;
  // The metadata words for the 16 rows of one mma.
  static constexpr int kMetadataWords = sparse::is_integer(B::kDtype) ? 64 : 32;
  static constexpr int kMetadataBytes = kIsSparse ? kTile.a_rows / kMmaRows * kMetadataWords * 4 : 0;

  u8 b[kTile.b_rows * kKTileBytes];
  u8 a_and_metadata[kTile.a_rows * kRowBytes + kMetadataBytes];

  [[nodiscard]] KL_PORTABLE u8* a(int row) { return a_and_metadata + row * kRowBytes; }
  [[nodiscard]] KL_PORTABLE u32* metadata(int row) {
    const int word = row / kMmaRows * kMetadataWords;
    return reinterpret_cast<u32*>(a(kTile.a_rows)) + word;
  }
};

template <class B, PanelTile kTile>
using PanelEpilogueTile = EpilogueTile<AccumulatorOf<B, B>, kMmaRows, lesser(kTile.b_rows, 32)>;

// The shared memory of the tiled product before Hopper. The epilogue reuses the pipeline's stages.
template <class A, class B, PanelTile kTile>
union WarpPanelShared {
  PanelStage<A, B, kTile> stages[kTile.stages];
  PanelEpilogueTile<B, kTile> staging[kTile.warps];
};

constexpr int kProducerWarps = 4;  // The last warpgroup of Hopper's tiled product.

// The shared memory of Hopper's tiled product. Only the consumer warps run the epilogue.
template <class A, class B, PanelTile kTile>
struct PanelShared {
  PanelStage<A, B, kTile> stages[kTile.stages];
  PanelEpilogueTile<B, kTile> staging[kTile.warps - kProducerWarps];
  PipelineBarriers<kTile.stages> barriers[1];
};

// With TMA multicast, the two blocks of a cluster take neighbouring rows of a, and each loads half of b for both.
KL_PORTABLE constexpr bool multicasts_b(const PanelTile& tile) { return tile.b_rows >= 128; }

}  // namespace kernlet::kernels
