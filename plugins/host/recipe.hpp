// A recipe as the host sees it: one row for each kernel.
#pragma once

#include <span>
#include <string_view>

#include "core/formats/weights.hpp"
#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::plugin {

struct Row {
  const char* name = nullptr;
  const char* module = nullptr;
  const char* operation = nullptr;
  int format = 0;
  int dtype = 0;  // Of the dense operand.
  kernels::Tile tile;
  u32 shared_bytes = 0;  // Dynamic.
  // Set for the tensor-core matmul kernels, which take only some weights.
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

template <class Format, class T, kernels::Tile kTile>
constexpr Row plain(const char* name, const char* module, const char* operation) {
  return {name, module, operation, Format::kId, T::kDtype, kTile};
}

#define KL_PLAIN_ROW(kernel, operation)                        \
  template <class Format, class T, kernels::Tile kTile>        \
  constexpr Row kernel(const char* name, const char* module) { \
    return plain<Format, T, kTile>(name, module, operation);   \
  }
KL_PLAIN_ROW(quantize, "quantize")
KL_PLAIN_ROW(sum_scales, "sum_scales")
KL_PLAIN_ROW(nest_scales, "nest_scales")
KL_PLAIN_ROW(dequantize, "dequantize")
KL_PLAIN_ROW(matmul_general, "matmul")
#undef KL_PLAIN_ROW

template <class Layout, class T, kernels::Tile kTile>
constexpr Row matmul_few_rows(const char* name, const char* module) {
  Row row = plain<typename Layout::Format, T, kTile>(name, module, "matmul");
  row.shared_bytes = sizeof(kernels::FewRowsShared<Layout, kTile>);
  row.accepts = Layout::accepts;
  row.span = Layout::kSpan;
  return row;
}

}  // namespace rows
}  // namespace kernlet::plugin

#define KL_ROW(module, kernel, decoder, type, tile) \
  rows::kernel<recipe::decoder, recipe::type, recipe::tile>(#kernel "_" #decoder "_" #type "_" #tile, #module),
