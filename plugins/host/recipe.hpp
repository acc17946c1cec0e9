// A recipe as the host sees it: what it knows of each kernel, whatever the family.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::plugin {

// The operation of a kernel that only prepares the operands of another.
constexpr const char* kHelper = nullptr;

// A family derives its own description from this, in host/kernels.hpp. There, describe::FUNCTION<Format, T, kTile>()
// gives the description of each of that function's rows.
struct KernelInfo {
  const char* operation = kHelper;
  u64 formats = 0;            // A bit for each format that the kernel takes.
  int dtype = 0;              // Of the dense operand, or the format of an input of codes. 0: any float.
  u32 shared_bytes = 0;       // Dynamic shared memory.
  bool has_any_size = false;  // Each launch says how much shared memory it takes, and may have fewer threads.
  bool has_clusters = false;

  // The row gives the rest.
  const char* name = nullptr;  // FUNCTION_DECODER_TYPE_TILE.
  const char* function = nullptr;
  const char* tile_name = nullptr;
  const char* module = nullptr;
  int threads = 0;
  int blocks_per_sm = 0;
};

// The kernels of one family in one recipe.
using KernelTable = std::span<const KernelInfo* const>;

struct Recipe {
  std::string_view name;  // Its folder's, without "plugin-".
  std::span<const KernelTable* const> families;
  u32 shared_bytes;
  bool has_tensor_cores;
  bool has_bf16;
  bool has_bulk_copy;
  bool has_pdl;  // From the recipe, never from the device: only then do the kernels wait for each other.
};

// The fields that a row's words for its format and type decide.
template <class Format, class T>
constexpr KernelInfo kernel_of(const char* operation, size_t shared_bytes = 0) {
  KernelInfo info{.operation = operation, .shared_bytes = static_cast<u32>(shared_bytes)};
  if constexpr (requires { Format::kId; }) {
    info.formats = FormatList<Format>::kMask;
  } else {
    info.formats = std::is_same_v<Format, Table4> ? FormatList<Nf4, Fp4>::kMask : EveryFormat::kMask;
  }
  if constexpr (requires { T::kId; }) {
    info.dtype = T::kId;
  } else {
    info.dtype = T::kDtype;
  }
  return info;
}

template <class Kernel, class Tile>
constexpr Kernel with_row(Kernel kernel, const char* name, const char* function, const char* tile_name,
                          const char* module, const Tile& tile) {
  KernelInfo& info = kernel;
  info.name = name;
  info.function = function;
  info.tile_name = tile_name;
  info.module = module;
  info.threads = tile.threads();
  info.blocks_per_sm = tile.blocks_per_sm;
  return kernel;
}

}  // namespace kernlet::plugin

// Defines describe::FUNCTION as an expression in Format, T and kTile.
#define KL_DESCRIBE(function, ...)             \
  template <class Format, class T, auto kTile> \
  constexpr auto function() {                  \
    return __VA_ARGS__;                        \
  }
