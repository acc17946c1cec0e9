// The words and tiles of the quantize family's rows. A kernel is named after its row's words.
#pragma once

#include "plugins/families/quantize/kernels/tile.hpp"
#include "plugins/kernels/vocabulary.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using kernels::QuantizeTile;
constexpr QuantizeTile w2{.warps = 2, .blocks_per_sm = 7};
constexpr QuantizeTile w4{.warps = 4, .blocks_per_sm = 4};
constexpr QuantizeTile w8{.warps = 8, .blocks_per_sm = 4};
constexpr QuantizeTile w16{.warps = 16, .blocks_per_sm = 2};
constexpr QuantizeTile w32{.warps = 32};
constexpr QuantizeTile runs8{.items_per_thread = 8};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
