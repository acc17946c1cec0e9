// The words that every recipe may use for a row's decoder, type and tile. A kernel is named after its row's words.
#pragma once

#include "core/formats/floats.hpp"
#include "plugins/kernels/matmul/few_rows_layout.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using f32 = F32;
using f16 = F16;
using bf16 = Bf16;

using nf4 = Nf4;
using nf4_by32 = kernels::NibbleLayout<Nf4, 32>;
using nf4_by64 = kernels::NibbleLayout<Nf4, 64>;

using kernels::Tile;
constexpr Tile runs4{.stages = 4, .resident = 4};
constexpr Tile runs8{.stages = 8};
constexpr Tile m8_n32{.tokens = 8, .rows = 32, .resident = 2};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
