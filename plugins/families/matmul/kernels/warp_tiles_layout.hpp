// The shared memory of the tiled matmuls on mma, which the host must size.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"

namespace kernlet::kernels {

constexpr int kWarpRows = kWarpSize;  // Of plain weights.

// MatmulTile::columns counts 16-bit values, so a stage has twice as many of 8 bits.
template <class W, MatmulTile kTile>
union WarpTilesShared {
  static constexpr bool kTurns = kIsSame<W, Transposed>;
  struct Stage {
    SwizzledTile<kTurns ? kTile.columns : kTile.rows, 2 * (kTurns ? kTile.rows : kTile.columns)> w;
    SwizzledTile<kTile.tokens, 2 * kTile.columns> x;
  } stages[kTile.stages];
  float turned[kTile.warps][8][kWarpRows + 4];  // The padding spreads a fragment over all banks.
};

template <class Format, MatmulTile kTile>
struct WarpSlabsShared {
  using Layout = DecoderLayout<Format>;
  using Inputs = SwizzledTile<kTile.tokens, kKTileBytes>[kTile.depth];
  struct Stored {
    typename Layout::Stage slabs[kTile.warps][kTile.slabs];
    typename Layout::Decoded decoded[kTile.warps];
    typename Layout::Tables tables;
  };
  // What fits the 99 KiB of most Ampere and Ada cards.
  static constexpr int kStages = lesser<int>(kTile.stages, (99 * 1024 - 128 - sizeof(Stored)) / sizeof(Inputs));

  struct Rings {
    Inputs inputs[kStages];
    Stored stored;
  };

  union {
    Rings rings;
    float sums[kTile.depth][kTile.tokens][kTile.rows + 4];
  };
};

}  // namespace kernlet::kernels
