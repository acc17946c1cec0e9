// The tiles that the example's rows name. Host code and device code both read every .hpp in this folder.
#pragma once

#include "plugins/kernels/vocabulary.hpp"

namespace kernlet::kernels {

// A tile may have any fields, but must have `blocks_per_sm` and `threads()`.
struct ExampleTile {
  int warps;
  int blocks_per_sm;  // For __launch_bounds__.

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

constexpr kernels::ExampleTile w1{.warps = 1, .blocks_per_sm = 16};
constexpr kernels::ExampleTile w8{.warps = 8, .blocks_per_sm = 4};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
