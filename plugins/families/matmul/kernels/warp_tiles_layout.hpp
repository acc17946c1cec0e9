// The shared memory of matmul_warp_tiles and matmul_warp_slabs, which the host must size.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"

namespace kernlet::kernels {

constexpr int kWarpRows = kWarpSize;  // The rows that a warp of matmul_warp_tiles takes.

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
  float epilogue[kTile.warps][kMmaTokens][kWarpRows + kBankPadding];  // Where each warp transposes its accumulators.
};

template <class Format, MatmulTile kTile>
struct WarpSlabsShared {
  using Layout = DecoderLayout<Format>;
  using XStage = SwizzledTile<kTile.tokens, kKTileBytes>[kTile.k_slices];
  struct Decoding {
    typename Layout::Stage slabs[kTile.warps][kTile.packed_stages];
    typename Layout::Scratch scratch[kTile.warps];
    typename Layout::Tables tables;
  };
  // As many stages of x as fit the 99 KiB of most Ampere and Ada cards, less 128 bytes for alignment.
  static constexpr int kStages = lesser<int>(kTile.stages, (99 * 1024 - 128 - sizeof(Decoding)) / sizeof(XStage));

  struct Buffers {
    XStage x[kStages];
    Decoding decoding;
  };

  union {
    Buffers buffers;
    float partials[kTile.k_slices][kTile.tokens][kTile.rows + kBankPadding];  // The epilogue's partial sums.
  };
};

}  // namespace kernlet::kernels
