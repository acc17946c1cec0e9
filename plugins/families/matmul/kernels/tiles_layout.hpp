// The arguments and shared memory of matmul_tiles, Hopper's kernel, which the host must fill and size.
#pragma once

#include "plugins/families/matmul/kernels/operands.hpp"

namespace kernlet::kernels {

constexpr int kTmaStoreTokens = 32;  // The tokens of one TMA store.

// A tile of many tokens takes a shorter mainloop if it has no more than these.
constexpr int kShortTileTokens = 64;

// See plugin-sm90/matmul/epilogue.cuh.
enum class Epilogue : u8 { kReduce, kTma, kDirect };

// A cluster takes one work item at a time. With split-K that is one tile, whose K its blocks share. With multicast it
// is two tiles of the same tokens and neighbouring rows.
struct TilesArguments {
  // x[1] loads the tiles that have no more than `few_tokens`, since TMA is slow to zero-fill rows outside a matrix.
  TensorMap x[2];
  TensorMap w;
  TensorMap y;
  MatmulArguments matmul;
  Rasterization order;
  u32 items;
  u32 clusters;  // Without Epilogue::kReduce the kernel is persistent, and they may be fewer than the work items.
  u32 split_k;   // The blocks that share a tile's K.

  u32 expect_tx_bytes[2];  // The bytes that a stage's full mbarrier expects, with each tensor map of x.
  int tma_box_tokens[2];   // The tokens of each map's TMA box.
  int few_tokens;
  int tile_rows;  // On mma it may be fewer than the tile has room for.
  int steps;      // In all of K.
  int steps_per_split;
  bool reads_w_once;  // An expert has about one tile of tokens, so the L2 cache need not keep the weights.
  bool multicast_x;
  bool tma_loads_w;  // Only packed weights with an unaligned pitch are loaded by cp.async instead.
  Epilogue epilogue;
};

KL_PORTABLE constexpr bool uses_wgmma(const MatmulTile& tile) { return tile.rows % kWgmmaRows == 0; }
// Only Epilogue::kReduce can add up K slices.
KL_PORTABLE constexpr bool can_persist(const MatmulTile& tile) { return uses_wgmma(tile) && tile.k_slices == 1; }
// The TMA epilogue pays only for many tokens.
KL_PORTABLE constexpr bool can_tma_store(const MatmulTile& tile) { return tile.tokens >= 128 && can_persist(tile); }
KL_PORTABLE constexpr bool has_short_mainloop(const MatmulTile& tile) { return can_tma_store(tile); }
// A launch may leave some of such a tile's warps idle, so that its blocks fill the GPU evenly.
KL_PORTABLE constexpr bool may_lose_rows(const MatmulTile& tile) {
  return !uses_wgmma(tile) && tile.rows > 2 * kMmaRows;
}

// On mma, a stage holds a whole step.
KL_PORTABLE constexpr int k_tiles_per_stage(const MatmulTile& tile) { return uses_wgmma(tile) ? 1 : kKTilesPerStep; }

// Each K slice has two pipelines. The main one carries x, and weights that need no decoding. The side one carries
// packed weights, or the scales of the operands.
template <class W, class X, MatmulTile kTile>
struct TilesShared {
  using Operands = OperandKinds<W, X>;
  using Layout = typename Operands::Layout;
  static constexpr int kConsumerWarps = kTile.rows / kMmaRows * kTile.k_slices;

  // A main stage has the tokens' k-tiles, and then the weights' unless they are decoded. The swizzle needs the
  // alignment.
  struct alignas(1024) Stage {
    u8 rows[kTile.tokens * k_tiles_per_stage(kTile) + (Operands::kDecodes ? 0 : kTile.rows)][kKTileBytes];
  };
  using PackedStage = typename Layout::Stage[Operands::kDecodes ? kTile.rows / kMmaRows : 1];
  using StoreBuffer = u16[kTmaStoreTokens][kWgmmaRows];

  // What the partial sums do not overwrite.
  struct Small {
    alignas(16) float scales[Operands::kStagesScales ? kTile.stages : 1]
                            [Operands::kStagesScales ? kTile.tokens + kTile.rows : 4];
    PipelineBarriers<kTile.stages> main[kTile.k_slices];
    PipelineBarriers<Operands::kDecodes ? kTile.packed_stages : kTile.stages> side[kTile.k_slices];
    typename Layout::Tables tables;
    typename Layout::Scratch scratch[kConsumerWarps];
  };

  // An SM has 228 KiB of shared memory, of which the driver reserves 1 KiB for each block.
  static constexpr int kSmKibibytes = 228;
  static constexpr int kRoom = (kSmKibibytes / kTile.blocks_per_sm - 1) * 1024 - round_up<int>(sizeof(Small), 1024);
  static constexpr int kStagesPerStep =
      (Operands::kDecodes ? Operands::kStepKTiles : kKTilesPerStep) / k_tiles_per_stage(kTile);
  static constexpr int kStageBytes = kTile.k_slices * sizeof(Stage);
  static constexpr int kPackedBytes = round_up<int>(kTile.k_slices * sizeof(PackedStage), 512);
  static constexpr int kStoreBytes = can_tma_store(kTile) ? kConsumerWarps / kWarpgroupWarps * sizeof(StoreBuffer) : 0;

  // The room goes to packed stages, then to main stages, then to store buffers, and each gets at least two. TMA serves
  // requests in order, so x would queue behind weights that are fetched further ahead than it is. With few tokens, both
  // pipelines therefore hold the same number of steps.
  static constexpr int kPackedStages = greater(
      2, lesser(kTile.packed_stages, (kRoom - 2 * kStoreBytes) / (kPackedBytes + kStagesPerStep * kStageBytes)));
  static constexpr int kLeft = kRoom - (Operands::kDecodes ? kPackedStages * kPackedBytes : 0);
  static constexpr int kStages = greater(2, lesser(kTile.stages, (kLeft - 2 * kStoreBytes) / kStageBytes));
  static constexpr int kStoreBuffers =
      greater(2, lesser(kTile.tokens / kTmaStoreTokens, (kLeft - kStages * kStageBytes) / greater(kStoreBytes, 1)));

  struct Buffers {
    union {
      Stage stages[kTile.k_slices][kStages];
      u8 stages_and_stores[kStages * kStageBytes + kStoreBuffers * kStoreBytes];
    };
    PackedStage packed[kTile.k_slices][kPackedStages];
  };

  union {
    Buffers buffers;
    float partials[kTile.k_slices][kTile.tokens][kTile.rows + kBankPadding];  // For epilogue_reduce.
  };
  Small small;
};

}  // namespace kernlet::kernels
