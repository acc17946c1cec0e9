// The arguments and shared memory of Hopper's tiled matmul, which the host must fill and size.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"

namespace kernlet::kernels {

constexpr int kOutputTokens = 32;  // Those that it hands to the copy engine at once.

// A cluster takes a unit: one tile, whose K its blocks split, or two neighbouring tiles that share their tokens.
struct TilesArguments {
  // For full tiles of tokens, and for the others. The engine is slow to make up rows that lie outside a matrix.
  TensorMap x[2];
  TensorMap w;
  TensorMap y;
  MatmulArguments product;
  u32 token_tiles;
  u32 band_tiles;  // Units go through this many tiles of tokens for each tile of rows, to share what they read.
  u32 band_units;
  u32 units;
  u32 clusters;  // Fewer than the units only if y is mapped.
  u32 split_k;

  u32 stage_bytes[2];  // With each map of x.
  int box_tokens[2];
  int steps;  // Along K: of a decoder, or else boxes.
  int steps_per_split;
  bool reads_w_once;
  bool multicast_x;
  bool tma_loads_w;  // The copy engine reads the weights. It always does unless they are decoded.
  bool tma_store;
};

KL_PORTABLE constexpr bool uses_wgmma(const MatmulTile& tile) { return tile.rows % kWgmmaRows == 0; }
KL_PORTABLE constexpr bool can_tma_store(const MatmulTile& tile) { return tile.tokens >= 128 && tile.depth == 1; }

// Without wgmma a stage holds a whole step.
KL_PORTABLE constexpr int k_tiles_per_stage(const MatmulTile& tile) { return uses_wgmma(tile) ? 1 : kKTilesPerStep; }

template <class W, class X, MatmulTile kTile>
struct TilesShared {
  using Operands = OperandKinds<W, X>;
  using Layout = typename Operands::Layout;
  static constexpr int kWarps = kTile.rows / kMmaRows * kTile.depth;  // Those that multiply.

  // Boxes of each token, and then, unless they are decoded, of each row of weights.
  struct alignas(1024) Stage {
    u8 rows[kTile.tokens * k_tiles_per_stage(kTile) + (Operands::kDecodes ? 0 : kTile.rows)][kKTileBytes];
  };
  using StoredStage = typename Layout::Stage[Operands::kDecodes ? kTile.rows / kMmaRows : 1];
  using OutputBox = u16[kOutputTokens][kWgmmaRows];

  struct Small {
    alignas(16) float scales[Operands::kStagesScales ? kTile.stages : 1]
                            [Operands::kStagesScales ? kTile.tokens + kTile.rows : 4];
    PipelineBarriers<kTile.stages> inputs[kTile.depth];
    // Of what the helping warps bring: stored weights, or scales.
    PipelineBarriers<Operands::kScaled ? kTile.stages : kTile.slabs> helped[kTile.depth];
    typename Layout::Tables tables;
    typename Layout::Decoded decoded[kWarps];
  };

  // The copy engine works in order, so x would wait behind weights that are fetched further ahead than it is. With few
  // tokens, both get the same number of steps.
  static constexpr int kRoom = (228 / kTile.blocks_per_sm - 1) * 1024 - round_up<int>(sizeof(Small), 1024);
  static constexpr int kStagesInStep = kKTilesPerStep / k_tiles_per_stage(kTile);
  static constexpr int kStageBytes = kTile.depth * sizeof(Stage);
  static constexpr int kStoredBytes = round_up<int>(kTile.depth * sizeof(StoredStage), 512);
  static constexpr int kOutputBytes = can_tma_store(kTile) ? kWarps / 4 * sizeof(OutputBox) : 0;
  static constexpr int kStoredStages =
      greater(2, lesser(kTile.slabs, (kRoom - 2 * kOutputBytes) / (kStoredBytes + kStagesInStep * kStageBytes)));
  static constexpr int kLeft = kRoom - (Operands::kDecodes ? kStoredStages * kStoredBytes : 0);
  static constexpr int kStages = greater(2, lesser(kTile.stages, (kLeft - 2 * kOutputBytes) / kStageBytes));
  static constexpr int kOutputBoxes =
      greater(2, lesser(kTile.tokens / kOutputTokens, (kLeft - kStages * kStageBytes) / greater(kOutputBytes, 1)));

  struct Rings {
    union {
      Stage stages[kTile.depth][kStages];
      u8 stages_and_outputs[kStages * kStageBytes + kOutputBoxes * kOutputBytes];
    };
    StoredStage stored[kTile.depth][kStoredStages];
  };

  union {
    Rings rings;
    // Unless y is mapped, a block takes one tile and ends with this. The padding spreads a fragment over all banks.
    float sums[kTile.depth][kTile.tokens][kTile.rows + 4];
  };
  Small small;
};

}  // namespace kernlet::kernels
