// The arguments of matmul_few_rows, and its shared memory, which the host must size.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

constexpr int kChunkColumns = 32;  // The 4-bit codes in a 16-byte chunk.

// Up to three products of one x, whose weights have the same block size and are all nested or not. Their thread blocks
// follow one another in the grid.
struct FewRowsArguments {
  static constexpr int kMostMatrices = 3;
  u32 first_blocks[kMostMatrices] = {0, ~0U, ~0U};
  MatmulArguments matrices[kMostMatrices] = {};
};

// NF4 or FP4, whose sums are scaled after each span of columns. The span must divide both K and the block size.
template <int kSpanColumns>
struct NibbleLayout {
  using Format = Table4;
  static constexpr int kSpan = kSpanColumns;

  struct Tables {
    PairTable pairs;
    float scale_table[nested::kTableSize];
  };

  // A stage holds kColumns of one slab.
  template <int kColumns>
  struct alignas(128) Stage {
    u8 codes[kMmaRows * kColumns / 2];              // Row-major, in swizzled chunks.
    u32 scales[kMmaRows * kColumns / kSpan];        // Row-major. A nested scale arrives as the word with its code.
    u32 group_scales[kMmaRows * kColumns / kSpan];  // The scales of nested scales.
  };

  static bool accepts(const MatmulArguments& args) {
    const Weights& w = args.w;
    return args.columns <= kMostFusedColumns && args.columns % kSpan == 0 && w.block_columns >= kSpan &&
           reinterpret_cast<u64>(w.parts[kCodes]) % 16 == 0 && reinterpret_cast<u64>(w.parts[kScales]) % 4 == 0;
  }
};

// Each warp has its own stages.
template <class Layout, MatmulTile kTile>
struct FewRowsShared {
  typename Layout::Tables tables;
  union Warp {
    typename Layout::template Stage<kTile.columns_per_step> stages[kTile.stages];
    float partials[kTile.tokens][kTile.rows + kBankPadding];  // The epilogue's partial sums.
  } warps[kTile.warps];
};

}  // namespace kernlet::kernels
