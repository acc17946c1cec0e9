// The shared memory of the sparse kernels, which the host must size.
#pragma once

#include "plugins/families/sparse/kernels/arguments.hpp"

namespace kernlet::kernels {

// 16-bit integers are multiplied as two planes of bytes.
template <class T>
constexpr int kPlanes = T::kDtype == Integers<16>::kDtype ? 2 : 1;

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

template <class A, class B>
using SumOf = Choice<sparse::is_integer(B::kDtype), Choice<kPlanes<A> * kPlanes<B> == 1, int, i64>, float>;

// A warp's sums on their way out, in lines as the output has them. The padding spreads a fragment over the banks.
template <class Sum, int kRows, int kColumns>
struct alignas(16) Patch {
  static constexpr int kRowPitch = kColumns + (kRows > 8 ? 8 : 4);
  static constexpr int kColumnPitch = kRows + (kRows > 8 ? 4 : 0);

  Sum sums[greater(kRows * kRowPitch, kColumns* kColumnPitch)];

  KL_PORTABLE Sum& at(bool by_columns, int row, int column) {
    return sums[by_columns ? column * kColumnPitch + row : row * kRowPitch + column];
  }
};

// For one warp of spmm_vectors. The tile's `columns` are the bytes of b's rows that it takes.
template <class A, class B, SparseTile kTile>
union SlabShared {
  static constexpr int kChunks = kTile.columns / kChunkBytes;
  static constexpr int kColumns = kTile.columns * 8 / sparse::bits_in(B::kDtype);

  struct alignas(128) Stage {
    u8 rows[kWarpSize][kChunks][kChunkBytes];
    u16 vectors[kWarpSize][sparse::kLongestVector];
  };
  Stage ring[kTile.stages];
  Patch<SumOf<A, B>, sparse::kLongestVector, kColumns> patch;
};

// A step of a tiled product: 128 bytes of each row of b, and what multiplies them. The tile's `tokens` are b's rows.
template <class A, class B, SparseTile kTile>
struct alignas(1024) PanelStage {
  static constexpr bool kIsSparse = kIsSame<A, TwoOfFour>;
  static constexpr int kRowBytes = kIsSparse ? kKTileBytes / 2 : kKTileBytes;
  static constexpr int kWords = sparse::is_integer(B::kDtype) ? 64 : 32;  // Of places, for 16 rows.
  static constexpr int kPlaceBytes = kIsSparse ? kTile.rows / kMmaRows * kWords * 4 : 0;

  u8 b[kTile.tokens * kKTileBytes];
  u8 a_and_places[kTile.rows * kRowBytes + kPlaceBytes];

  [[nodiscard]] KL_PORTABLE u8* a(int row) { return a_and_places + row * kRowBytes; }
  [[nodiscard]] KL_PORTABLE u32* places(int row) {
    const int word = row / kMmaRows * kWords;
    return reinterpret_cast<u32*>(a(kTile.rows)) + word;
  }
};

template <class B, SparseTile kTile>
using PanelPatch = Patch<SumOf<B, B>, kMmaRows, lesser(kTile.tokens, 32)>;

template <class A, class B, SparseTile kTile>
union WarpPanelShared {
  PanelStage<A, B, kTile> ring[kTile.stages];
  PanelPatch<B, kTile> patches[kTile.warps];
};

// The last four warps load.
template <class A, class B, SparseTile kTile>
struct PanelShared {
  PanelStage<A, B, kTile> ring[kTile.stages];
  PanelPatch<B, kTile> patches[kTile.warps - 4];
  PipelineBarriers<kTile.stages> barriers[1];
};

// Two blocks then take neighbouring rows, and each loads half of b for both.
KL_PORTABLE constexpr bool multicasts_b(const SparseTile& tile) { return tile.tokens >= 128; }

}  // namespace kernlet::kernels
