// What the host knows of each matmul kernel.
#pragma once

#include "plugins/families/matmul/kernels/dots_layout.hpp"
#include "plugins/families/matmul/kernels/few_rows_layout.hpp"
#include "plugins/families/matmul/kernels/gemv/layout.hpp"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/families/matmul/kernels/warp_steps_layout.hpp"
#include "plugins/families/matmul/kernels/warp_tiles_layout.hpp"
#include "plugins/families/matmul/operations.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

enum class MatmulKind : u8 {
  kGeneral,    // On the CUDA cores, or no product at all.
  kDots,       // On the CUDA cores, for a few tokens of any type.
  kGemv,       // mma or dp4a as integer dot products, for a few tokens of any type.
  kWarpSteps,  // mma for a few tokens of 16 bits.
  kFewRows,    // mma for a few tokens of NF4 or FP4.
  kWarpTiles,  // mma, fed by the threads' own copies. It splits K through the scratch.
  kTiles,      // Fed by TMA, in clusters that can split K.
};

// The weights that a kernel takes: packed in one of its formats, or plain values in one orientation or either.
enum class Takes : u8 { kPacked, kPlain, kTransposed, kEither };

// How a kernel reads x: as it is given, or from a copy in bf16, in E4M3, in the terms of SplitF32, or in f16 with a
// scale for each row.
enum class XForm : u8 { kAsGiven, kBf16, kFp8, kSplit, kF16 };

// The decode_cycles of a format that has no decoder of its own.
constexpr int kCyclesOfGeneralDecoder = 250;

struct MatmulKernel : KernelInfo {
  kernels::MatmulTile tile;
  MatmulKind kind = MatmulKind::kGeneral;
  Takes weights = Takes::kPacked;
  XForm form = XForm::kAsGiven;  // A kernel for 16 bits takes a copy as well.
  bool swaps_operands = false;   // The tokens are wgmma's A operand, so a scale for each k-tile costs nothing.
  bool fills_pair_table = false;
  bool has_short_mainloop = false;  // For tiles of no more than kShortTileTokens.
  bool promotes_often = false;      // In matmul_warp_tiles: after every k-tile.
  int stage_columns = 0;            // In matmul_warp_slabs: the pipeline of x.
  int x_stages = 0;
  int span = 0;           // The columns that share a scale in matmul_few_rows.
  int tma_pitch = 0;      // The bytes of a row in a step of packed weights, as TMA leaves them.
  int decode_cycles = 0;  // The time to decode 64 rows of a k-tile.
  u32 table_bytes = 0;    // In matmul_warp_steps: the block's tables, and a warp's stages and scratch.
  u32 warp_bytes = 0;
  int most_columns = INT32_MAX;
  bool (*accepts)(const kernels::MatmulArguments& a) = nullptr;
};

namespace describe {

KL_DESCRIBE(list_tiles, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(align_rows, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(round_rows, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(round_rows_to_fp8, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(scale_rows, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(scale_columns, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(add_splits, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(split_rows, MatmulKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(add_outliers, MatmulKernel{kernel_of<Format, T>(op::AddOutliers::kName), kTile})
KL_DESCRIBE(add_few_outliers, MatmulKernel{kernel_of<Format, T>(op::AddOutliers::kName), kTile})
KL_DESCRIBE(sort_choices, MatmulKernel{kernel_of<Format, T>(op::SortChoices::kName), kTile})
KL_DESCRIBE(spread_rows, MatmulKernel{kernel_of<Format, T>(op::SpreadRows::kName), kTile})
KL_DESCRIBE(apply_gate, MatmulKernel{kernel_of<Format, T>(op::ApplyGate::kName), kTile})
KL_DESCRIBE(combine_rows, MatmulKernel{kernel_of<Format, T>(op::CombineRows::kName), kTile})

template <class Format, class T, kernels::MatmulTile kTile>
constexpr MatmulKernel reorder_inputs() {
  MatmulKernel kernel{kernel_of<Format, T>(kHelper), kTile};
  kernel.has_any_size = true;
  return kernel;
}

// The times are fitted on an H100, and a recipe's costs may scale them.
template <class Format>
constexpr int decode_cycles() {
  if constexpr (kernels::DecodedByRuns<Format> || std::is_same_v<Format, Map8>) {
    return kCyclesOfGeneralDecoder;
  } else if constexpr (std::is_same_v<Format, kernels::PlainBf16>) {
    return 200;
  } else if constexpr (kernels::GgufOfTable<Format>) {
    return Format::kAlignment == 1 ? 165 : 138;
  } else if constexpr (kernels::BlocksOfGguf<Format>) {
    return kernels::DecoderLayout<Format>::kStepBytes * 8 / kernels::kStepColumns == 4 ? 113 : 145;
  } else {
    return std::is_same_v<Format, Nvfp4> ? 125 : (Format::kCodeBits <= 4 ? 108 : 160);
  }
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_general() {
  MatmulKernel kernel{kernel_of<W, X>(op::Matmul::kName), kTile};
  if (std::is_same_v<W, kernels::Dense>) kernel.weights = Takes::kEither;
  return kernel;
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel tiled(MatmulKind kind, size_t shared_bytes) {
  MatmulKernel kernel{kernel_of<W, X>(op::Matmul::kName, shared_bytes), kTile, kind};
  if (std::is_same_v<W, kernels::Dense>) kernel.weights = Takes::kPlain;
  if (std::is_same_v<W, kernels::Transposed>) kernel.weights = Takes::kTransposed;
  if (std::is_same_v<X, kernels::SplitF32>) kernel.form = XForm::kSplit;
  using Operands = kernels::OperandKinds<W, X>;
  if constexpr (Operands::kDecodes) {
    if (Operands::kScaled) kernel.form = XForm::kFp8;
    kernel.accepts = Operands::Layout::accepts;
    kernel.tma_pitch = kernels::DecoderLayout<W>::kTmaPitch;
    kernel.fills_pair_table = kernels::DecodedByPairTable<W> || Operands::kScaled;
    constexpr int kCyclesToDecodeFp8 = std::is_same_v<W, Mxfp4> ? 200 : 150;
    kernel.decode_cycles = Operands::kScaled ? kCyclesToDecodeFp8 : decode_cycles<W>();
  }
  return kernel;
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_warp_tiles() {
  MatmulKernel kernel = tiled<W, X, kTile>(MatmulKind::kWarpTiles, sizeof(kernels::WarpTilesShared<W, kTile>));
  kernel.promotes_often = kernels::OperandKinds<W, X>::kScaled && !std::is_same_v<W, RowInt8>;
  if (!kernels::can_promote(kTile)) kernel.most_columns = kernels::kMostInt32Columns;
  return kernel;
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_warp_slabs() {
  using Shared = kernels::WarpSlabsShared<W, kTile>;
  MatmulKernel kernel = tiled<W, X, kTile>(MatmulKind::kWarpTiles, sizeof(Shared));
  kernel.stage_columns = Shared::kStageColumns;
  kernel.x_stages = Shared::kStages;
  if (std::is_same_v<W, kernels::PlainBf16>) kernel.formats = u64{1} << kDenseFormat;
  return kernel;
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_dots() {
  MatmulKernel kernel{kernel_of<W, X>(op::Matmul::kName), kTile, MatmulKind::kDots};
  if (std::is_same_v<W, kernels::Dense>) kernel.weights = Takes::kPlain;
  if (std::is_same_v<W, kernels::Table8>) kernel.formats = kernels::Table8::Formats::kMask;
  kernel.accepts = kernels::dots_accept<W>;
  return kernel;
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_tiles() {
  MatmulKernel kernel = tiled<W, X, kTile>(MatmulKind::kTiles, sizeof(kernels::TilesShared<W, X, kTile>));
  kernel.has_clusters = true;
  constexpr bool kSkipsTokens = !kernels::OperandKinds<W, X>::kScaled || std::is_same_v<W, kernels::Fp8Blocks>;
  kernel.has_short_mainloop = kSkipsTokens && kernels::has_short_mainloop(kTile);
  if constexpr (std::is_same_v<W, kernels::Fp8Blocks>) {
    kernel.accepts = W::template accepts<kTile>;
    kernel.swaps_operands = true;
  }
  if (std::is_same_v<W, RowInt8>) kernel.most_columns = kernels::kMostInt32Columns;
  return kernel;
}

template <class W, class X, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_warp_steps() {
  MatmulKernel kernel = tiled<W, X, kTile>(MatmulKind::kWarpSteps, 0);
  kernel.has_any_size = true;
  kernel.table_bytes = sizeof(typename kernels::DecoderLayout<W>::Tables);
  kernel.warp_bytes = sizeof(kernels::WarpStepsStages<W>);
  return kernel;
}

template <class Format, class T, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_gemv() {
  MatmulKernel kernel{kernel_of<Format, T>(op::Matmul::kName), kTile, MatmulKind::kGemv};
  kernel.formats = kernels::GemvFormats::kMask;
  kernel.has_any_size = true;
  return kernel;
}

template <class Layout, class T, kernels::MatmulTile kTile>
constexpr MatmulKernel matmul_few_rows() {
  MatmulKernel kernel{
      kernel_of<typename Layout::Format, T>(op::Matmul::kName, sizeof(kernels::FewRowsShared<Layout, kTile>)), kTile,
      MatmulKind::kFewRows};
  kernel.accepts = Layout::accepts;
  kernel.span = Layout::kSpan;
  return kernel;
}

}  // namespace describe
}  // namespace kernlet::plugin
