// A recipe as the host sees it: one row for each kernel.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "plugins/families/compress/kernels/arguments.hpp"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/families/matmul/kernels/warp_tiles_layout.hpp"
#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/families/sparse/kernels/layout.hpp"
#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::plugin {

// What a kernel is, as far as the host must tell them apart.
enum class Kind : u8 {
  kPlain,
  kByRuns,
  kReorderedRows,
  kReorderedValues,
  kFewRows,
  kWarpTiles,
  kTiles,
  kListTiles,
  kAlignRows,
  kReorderInputs,
  kStartChunks,
  kOpenStream,
  kGather,
  kArrangeLines,
  kExpandBands,
  kSamplePanel,
};

// The weights of a matmul kernel: its formats as they are stored, or plain values in one orientation or either.
enum class Takes : u8 { kStored, kPlain, kTransposed, kEither, kTwoOfFour };

struct KernelInfo {
  const char* name = nullptr;
  const char* module = nullptr;
  std::string_view operation;  // A literal.
  Kind kind = Kind::kPlain;
  u64 formats = 0;  // A bit for each that it takes.
  int dtype = 0;    // Of the dense operand, or the format of an input of codes. 0: any float.
  kernels::Tile tile;
  u32 shared_bytes = 0;  // Dynamic.
  // For matmul.
  Takes weights = Takes::kStored;
  bool (*accepts)(const kernels::MatmulArguments& a) = nullptr;
  i64 most_columns = INT32_MAX;
  bool scales_by_token = false;  // A scale for each box then costs nothing.
  int span = 0;
  int mapped_pitch = 0;  // Of a step of weights to decode, in shared memory.
  int sparse_dtype = 0;  // For SpMM that gathers.
};

struct Recipe {
  std::string_view folder;
  std::span<const KernelInfo> rows;
  u32 shared_bytes;
  bool has_tensor_cores;
  bool dependent_launch;  // From the recipe, never from the device: only then do the kernels wait for each other.
};

// What each kernel word of a recipe means to the host.
namespace rows {

template <class Format>
constexpr u64 formats_of() {
  if constexpr (requires { Format::kId; }) {
    return FormatList<Format>::kMask;
  } else {
    return std::is_same_v<Format, Table4> ? FormatList<Nf4, Fp4>::kMask : EveryFormat::kMask;
  }
}

template <class T>
constexpr int type_of() {
  if constexpr (requires { T::kId; }) {
    return T::kId;
  } else {
    return T::kDtype;
  }
}

#define KL_PLAIN_ROW(kernel, operation, kind, shared_bytes)                                          \
  template <class Format, class T, kernels::Tile kTile>                                              \
  constexpr KernelInfo kernel(const char* name, const char* module) {                                \
    return {name, module, operation, kind, formats_of<Format>(), type_of<T>(), kTile, shared_bytes}; \
  }
KL_PLAIN_ROW(quantize, "quantize", Kind::kPlain, 0)
KL_PLAIN_ROW(quantize_blocks, "quantize", Kind::kPlain, 0)
KL_PLAIN_ROW(set_table, "set_table", Kind::kPlain, 0)
KL_PLAIN_ROW(find_largest, "find_largest", Kind::kPlain, 0)
KL_PLAIN_ROW(sum_scales, "sum_scales", Kind::kPlain, 0)
KL_PLAIN_ROW(nest_scales, "nest_scales", Kind::kPlain, 0)
KL_PLAIN_ROW(dequantize, "dequantize", Kind::kByRuns, 0)
KL_PLAIN_ROW(dequantize_reordered, "dequantize", Kind::kReorderedRows, kernels::kReorderedBytes<kTile>)
KL_PLAIN_ROW(dequantize_values, "dequantize", Kind::kReorderedValues, 0)
KL_PLAIN_ROW(gather_plain, "gather_plain", Kind::kByRuns, 0)
KL_PLAIN_ROW(find_outliers, "find_outliers", Kind::kPlain, 0)
KL_PLAIN_ROW(quantize_inputs, "quantize_inputs", Kind::kPlain, 0)
KL_PLAIN_ROW(add_outliers, "add_outliers", Kind::kPlain, 0)
KL_PLAIN_ROW(add_few_outliers, "add_outliers", Kind::kPlain, 0)
KL_PLAIN_ROW(list_tiles, "prepare_matmul", Kind::kListTiles, 0)
KL_PLAIN_ROW(align_rows, "prepare_matmul", Kind::kAlignRows, 0)
KL_PLAIN_ROW(reorder_inputs, "prepare_matmul", Kind::kReorderInputs, kernels::kMostReorderedBytes)
KL_PLAIN_ROW(summarize, "summarize", Kind::kPlain, 0)
KL_PLAIN_ROW(find_bound, "find_bound", Kind::kPlain, 0)
KL_PLAIN_ROW(start_chunks, "prepare_compress", Kind::kStartChunks, 0)
KL_PLAIN_ROW(compress, "compress", Kind::kPlain, (kernels::kBatchBufferBytes<T, kTile>))
KL_PLAIN_ROW(compress_in_turns, "compress", Kind::kPlain,
             (kernels::kBatchBufferBytes<T, kTile> / kernels::kBufferTurns))
KL_PLAIN_ROW(finish_stream, "finish_stream", Kind::kPlain, 0)
KL_PLAIN_ROW(open_stream, "prepare_decompress", Kind::kOpenStream, 0)
KL_PLAIN_ROW(decompress, "decompress", Kind::kPlain, (kTile.warps * kernels::TileLayout<T>::kRowsBytes))
KL_PLAIN_ROW(spmm_general, "spmm", Kind::kPlain, 0)
KL_PLAIN_ROW(sddmm_general, "sddmm", Kind::kPlain, 0)
KL_PLAIN_ROW(sddmm_vectors, "sddmm", Kind::kGather, 0)
KL_PLAIN_ROW(sparse_softmax, "sparse_softmax", Kind::kPlain, 0)
KL_PLAIN_ROW(sparse_attention, "sparse_attention", Kind::kPlain, 0)
KL_PLAIN_ROW(arrange_lines, "prepare_sparse", Kind::kArrangeLines, 0)
KL_PLAIN_ROW(expand_bands, "prepare_sparse", Kind::kExpandBands, 0)
KL_PLAIN_ROW(sample_panel, "prepare_sparse", Kind::kSamplePanel, 0)
KL_PLAIN_ROW(optimizer_step, "optimize", Kind::kPlain, 0)
#undef KL_PLAIN_ROW

template <class A, class B, kernels::Tile kTile>
constexpr KernelInfo spmm_vectors(const char* name, const char* module) {
  KernelInfo row{name, module,    "spmm", Kind::kGather,
                 0,    B::kDtype, kTile,  kTile.warps * sizeof(kernels::SlabShared<A, B, kTile>)};
  row.sparse_dtype = A::kDtype;
  return row;
}

#define KL_PANEL_ROW(kernel, operation, kind, Shared)                                                         \
  template <class A, class B, kernels::Tile kTile>                                                            \
  constexpr KernelInfo kernel(const char* name, const char* module) {                                         \
    const Takes takes = std::is_same_v<A, kernels::TwoOfFour> ? Takes::kTwoOfFour : Takes::kPlain;            \
    return {name, module, operation, kind, 0, B::kDtype, kTile, sizeof(kernels::Shared<A, B, kTile>), takes}; \
  }
KL_PANEL_ROW(spmm_tiles, "spmm", Kind::kTiles, PanelShared)
KL_PANEL_ROW(sddmm_tiles, "sddmm", Kind::kTiles, PanelShared)
KL_PANEL_ROW(spmm_warp_tiles, "spmm", Kind::kWarpTiles, WarpPanelShared)
KL_PANEL_ROW(sddmm_warp_tiles, "sddmm", Kind::kWarpTiles, WarpPanelShared)
#undef KL_PANEL_ROW

template <class W, class X, kernels::Tile kTile>
constexpr KernelInfo matmul_general(const char* name, const char* module) {
  KernelInfo row{name, module, "matmul", Kind::kPlain, formats_of<W>(), type_of<X>(), kTile};
  if (std::is_same_v<W, kernels::Dense>) row.weights = Takes::kEither;
  return row;
}

template <class W, class X>
constexpr KernelInfo on_tensor_cores(KernelInfo row, Kind kind, u32 shared_bytes) {
  row.kind = kind;
  row.shared_bytes = shared_bytes;
  if (std::is_same_v<W, kernels::Dense>) row.weights = Takes::kPlain;
  if (std::is_same_v<W, kernels::Transposed>) row.weights = Takes::kTransposed;
  if constexpr (kernels::OperandKinds<W, X>::kDecodes) {
    row.accepts = kernels::DecoderLayout<W>::accepts;
    row.mapped_pitch = kernels::DecoderLayout<W>::kMappedPitch;
  }
  return row;
}

template <class W, class X, kernels::Tile kTile>
constexpr KernelInfo matmul_warp_tiles(const char* name, const char* module) {
  return on_tensor_cores<W, X>(matmul_general<W, X, kTile>(name, module), Kind::kWarpTiles,
                               sizeof(kernels::WarpTilesShared<W, kTile>));
}

template <class W, class X, kernels::Tile kTile>
constexpr KernelInfo matmul_warp_slabs(const char* name, const char* module) {
  return on_tensor_cores<W, X>(matmul_general<W, X, kTile>(name, module), Kind::kWarpTiles,
                               sizeof(kernels::WarpSlabsShared<W, kTile>));
}

template <class W, class X, kernels::Tile kTile>
constexpr KernelInfo matmul_tiles(const char* name, const char* module) {
  KernelInfo row = on_tensor_cores<W, X>(matmul_general<W, X, kTile>(name, module), Kind::kTiles,
                                         sizeof(kernels::TilesShared<W, X, kTile>));
  if constexpr (std::is_same_v<W, kernels::Fp8Blocks>) {
    row.accepts = W::template accepts<kTile>;
    row.scales_by_token = true;
  }
  if (std::is_same_v<W, RowInt8>) row.most_columns = kernels::kMostInt32Columns;
  return row;
}

template <class Layout, class T, kernels::Tile kTile>
constexpr KernelInfo matmul_few_rows(const char* name, const char* module) {
  KernelInfo row = matmul_general<typename Layout::Format, T, kTile>(name, module);
  row.kind = Kind::kFewRows;
  row.shared_bytes = sizeof(kernels::FewRowsShared<Layout, kTile>);
  row.accepts = Layout::accepts;
  row.span = Layout::kSpan;
  return row;
}

}  // namespace rows
}  // namespace kernlet::plugin

#define KL_ROW(module, kernel, decoder, type, tile) \
  rows::kernel<recipe::decoder, recipe::type, recipe::tile>(#kernel "_" #decoder "_" #type "_" #tile, #module),
