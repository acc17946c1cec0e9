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

// For matmul_few_rows. These need more than 99 KiB of shared memory.
constexpr Tile m8_n32_w16{.tokens = 8, .rows = 32, .columns = 256, .warps = 16, .stages = 2};
constexpr Tile m8_n112_w8{.tokens = 8, .rows = 112, .columns = 256, .warps = 8, .stages = 4};
constexpr Tile m16_n32_w16{.tokens = 16, .rows = 32, .columns = 128, .warps = 16, .stages = 4};
constexpr Tile m16_n112_w8{.tokens = 16, .rows = 112, .columns = 256, .warps = 8, .stages = 4};

// These fit 99 KiB.
constexpr Tile m8_n64_w8{.tokens = 8, .rows = 64, .columns = 256, .warps = 8, .stages = 3, .resident = 2};
constexpr Tile m8_n64_k128{.tokens = 8, .rows = 64, .columns = 128, .warps = 8, .stages = 5, .resident = 2};
constexpr Tile m16_n64_k128{.tokens = 16, .rows = 64, .columns = 128, .warps = 8, .stages = 5, .resident = 2};

// These fit 64 KiB. Without cp.async a deeper ring gains nothing.
constexpr Tile m8_n64_w8_s1{.tokens = 8, .rows = 64, .columns = 256, .warps = 8, .stages = 1};
constexpr Tile m16_n48_w8_s1{.tokens = 16, .rows = 48, .columns = 128, .warps = 8, .stages = 1};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
