// A recipe as the host sees it: one row for each kernel.
#pragma once

#include <span>
#include <string_view>
#include <type_traits>

#include "plugins/kernels/matmul/tiles_layout.hpp"
#include "plugins/kernels/matmul/warp_tiles_layout.hpp"
#include "plugins/kernels/quantize/arguments.hpp"
#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::plugin {

// What a kernel is, as far as the host must tell them apart.
enum class Kind : u8 { kPlain, kByRuns, kReorderedRows, kReorderedValues, kDense, kFewRows, kWarpTiles, kTiles };

struct Row {
  const char* name = nullptr;
  const char* module = nullptr;
  const char* operation = nullptr;
  Kind kind = Kind::kPlain;
  u64 formats = 0;  // A bit for each that it takes.
  int dtype = 0;    // Of the dense operand. 0: any.
  kernels::Tile tile;
  u32 shared_bytes = 0;  // Dynamic.
  // For matmul_few_rows, which takes only some weights.
  bool (*accepts)(const Weights& w, i64 columns) = nullptr;
  int span = 0;
};

struct Image {
  std::string_view module;
  const void* fatbin;
};

struct Recipe {
  std::span<const Row> rows;
  std::span<const Image> images;
  bool dependent_launch;  // From the recipe, never from the device: only then do the kernels wait for each other.
};

// Each plugin's generated source defines it.
const Recipe& this_recipe();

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

#define KL_PLAIN_ROW(kernel, operation, kind, shared_bytes)                                       \
  template <class Format, class T, kernels::Tile kTile>                                           \
  constexpr Row kernel(const char* name, const char* module) {                                    \
    return {name, module, operation, kind, formats_of<Format>(), T::kDtype, kTile, shared_bytes}; \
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
KL_PLAIN_ROW(matmul_general, "matmul", (std::is_same_v<Format, kernels::Dense> ? Kind::kDense : Kind::kPlain), 0)
KL_PLAIN_ROW(matmul_warp_tiles, "matmul", Kind::kWarpTiles, sizeof(kernels::WarpTilesShared<kTile>))
KL_PLAIN_ROW(matmul_tiles, "matmul", Kind::kTiles, sizeof(kernels::TilesShared<kTile>))
#undef KL_PLAIN_ROW

template <class Layout, class T, kernels::Tile kTile>
constexpr Row matmul_few_rows(const char* name, const char* module) {
  Row row = matmul_general<typename Layout::Format, T, kTile>(name, module);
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
