// The words and tiles of the optimize family's rows. A kernel is named after its row's words.
#pragma once

#include "plugins/families/optimize/kernels/tile.hpp"
#include "plugins/kernels/vocabulary.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using kernels::OptimizeTile;
constexpr OptimizeTile w8_s8_r3{.moment_blocks_per_warp = 8, .warps = 8, .blocks_per_sm = 3};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
