// The shared memory of the few-rows matmul, which the host must size.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

constexpr int kTokenGroup = 8;     // The columns of an mma.
constexpr int kChunkColumns = 32;  // What a decoder hands over at once.

// A 4-bit table format, scaled every kSpanColumns. That must divide both K and the block size.
template <int kSpanColumns>
struct NibbleLayout {
  using Format = Table4;
  static constexpr int kSpan = kSpanColumns;

  struct Tables {
    PairTable pairs;
    float scale_table[nested::kTableSize];
  };

  // One slab of kColumns.
  template <int kColumns>
  struct alignas(128) Stage {
    u8 codes[kMmaRows * kColumns / 2];        // Row by row, in swizzled pieces of 16 bytes.
    u32 scales[kMmaRows * kColumns / kSpan];  // Row by row. If nested, first the word that holds the scale's byte.
    u32 group_scales[kMmaRows * kColumns / kSpan];  // If nested.
  };

  static bool accepts(const MatmulArguments& a) {
    const Weights& w = a.w;
    return a.columns <= kMostFusedColumns && a.columns % kSpan == 0 && w.block_columns >= kSpan &&
           reinterpret_cast<u64>(w.parts[kCodes]) % 16 == 0 && reinterpret_cast<u64>(w.parts[kScales]) % 4 == 0;
  }
};

template <class Layout, MatmulTile kTile>
struct FewRowsShared {
  typename Layout::Tables tables;
  union Warp {
    typename Layout::template Stage<kTile.columns> ring[kTile.stages];
    float sums[kTile.tokens][kTile.rows + 4];  // The padding spreads a fragment over all banks.
  } warps[kTile.warps];
};

}  // namespace kernlet::kernels
