// The arguments and shared memory of matmul_warp_tiles and matmul_warp_slabs, which the host must fill and size.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"

namespace kernlet::kernels {

constexpr int kMostSplitK = 8;

// The first tiles have a block each. The others, which would leave the last wave short, have `split_k` blocks that
// share K. Those leave their sums in the scratch, and add_splits adds them in a fixed order.
struct WarpTilesArguments {
  Rasterization order;
  int tile_tokens;  // Both may be fewer than the kernel has room for.
  int tile_rows;
  u32 whole_tiles;
  u32 split_k;
  u32 steps;        // In all of K.
  float* partials;  // Indexed by split tile, block, token and row.
  MatmulArguments matmul;

  [[nodiscard]] KL_PORTABLE WorkTile tile(u32 index) const {
    const Rasterization::Place place = order.place_of(index);
    const int row = static_cast<int>(place.row_tile) * tile_rows;
    return {matmul, place.token_tile, tile_tokens, row, lesser(static_cast<int>(matmul.rows) - row, tile_rows)};
  }
};

// A block's warps form a grid of rows, tokens and K slices, in which the rows vary fastest.
KL_PORTABLE constexpr int row_warps(const MatmulTile& tile) { return tile.rows / tile.warp_rows; }
KL_PORTABLE constexpr int token_warps(const MatmulTile& tile) { return tile.warps / row_warps(tile) / tile.k_slices; }
KL_PORTABLE constexpr int warp_tokens(const MatmulTile& tile) { return tile.tokens / token_warps(tile); }

// Whether the registers hold partial sums beside the accumulators.
KL_PORTABLE constexpr bool can_promote(const MatmulTile& tile) { return tile.warp_rows * warp_tokens(tile) <= 32 * 64; }

// The epilogue transposes the accumulators through the mainloop's memory, as many of each warp's tokens at a time as
// fit `kRoom` bytes.
template <MatmulTile kTile, int kRoom>
struct EpilogueShared {
  using Token = float[kTile.rows + kBankPadding];
  static constexpr int kFitting = kRoom / (kTile.k_slices * token_warps(kTile) * int{sizeof(Token)});
  static constexpr int kTokens = lesser(warp_tokens(kTile), kFitting >= 64 ? 64 : (kFitting >= 32 ? 32 : 16));
  Token sums[kTile.k_slices][token_warps(kTile) * kTokens];
};

// The tile's columns count 16-bit values, so a stage holds twice as many of 8 bits.
template <class W, MatmulTile kTile>
union WarpTilesShared {
  static constexpr bool kTransposed = kIsSame<W, Transposed>;
  struct Stage {
    SwizzledTile<kTransposed ? kTile.columns_per_step : kTile.rows,
                 2 * (kTransposed ? kTile.rows : kTile.columns_per_step)>
        w;
    SwizzledTile<kTile.tokens, 2 * kTile.columns_per_step> x;
  } stages[kTile.stages];
  EpilogueShared<kTile, kTile.stages * sizeof(Stage)> epilogue;
};

template <class Format, MatmulTile kTile>
struct WarpSlabsShared {
  using Layout = DecoderLayout<Format>;
  static constexpr int kSlabs = kTile.warp_rows / kMmaRows;
  struct Decoding {
    typename Layout::Stage packed[kTile.warps][kSlabs];
    typename Layout::Scratch scratch[kTile.warps][kSlabs];
    typename Layout::Tables tables;
  };

  // x gets the room that the format leaves: the tile's stages, or fewer, or two shorter ones.
  static constexpr int kFittingColumns =
      (kTile.shared_kibibytes * 1024 - static_cast<int>(sizeof(Decoding))) / (kTile.k_slices * kTile.tokens * 2);
  static constexpr int kStageColumns =
      lesser(kTile.columns_per_step, kFittingColumns >= 512 ? 256 : (kFittingColumns >= 256 ? 128 : 64));
  static constexpr int kStages = greater(lesser(kTile.stages, kFittingColumns / kStageColumns), 2);
  using XStage = SwizzledTile<kTile.tokens, 2 * kStageColumns>;

  struct Buffers {
    XStage x[kTile.k_slices][kStages];
    Decoding decoding;
  };

  union {
    Buffers buffers;
    EpilogueShared<kTile, sizeof(Buffers)> epilogue;
  };
};

}  // namespace kernlet::kernels
