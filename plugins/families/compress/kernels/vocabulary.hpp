// The words and tiles of the compress family's rows. A kernel is named after its row's words.
#pragma once

#include "plugins/families/compress/kernels/tile.hpp"
#include "plugins/kernels/vocabulary.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using f8_e4m3 = F8E4m3;
using f8_e5m2 = F8E5m2;

using kernels::CompressTile;
constexpr CompressTile w4{.warps = 4};
constexpr CompressTile w4_r4{.warps = 4, .blocks_per_sm = 4};
constexpr CompressTile w4_r8{.warps = 4, .blocks_per_sm = 8};
constexpr CompressTile w6_r4{.warps = 6, .blocks_per_sm = 4};
constexpr CompressTile w8{.warps = 8, .blocks_per_sm = 4};
constexpr CompressTile w8_r2{.warps = 8, .blocks_per_sm = 2};
constexpr CompressTile w8_d2{.chunks_per_block = 2, .warps = 8, .blocks_per_sm = 4};
constexpr CompressTile w8_s0{.stages_input = false, .warps = 8};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
