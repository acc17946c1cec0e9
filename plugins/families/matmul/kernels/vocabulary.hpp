// The words and tiles of the matmul family's rows. A kernel is named after its row's words.
//
// A tile's name gives m (tokens) and n (rows), and then what tells it from its neighbours: k (columns_per_step),
// w (warps), d (k_slices), s (stages) and r (blocks_per_sm).
#pragma once

#include "plugins/families/matmul/kernels/few_rows_layout.hpp"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/kernels/vocabulary.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

// NF4 or FP4 for matmul_few_rows, with a scale for each 32 or 64 columns.
using table4_by32 = kernels::NibbleLayout<32>;
using table4_by64 = kernels::NibbleLayout<64>;

using long_int8 = kernels::LongInt8;
using fp8_e4m3_blocks = kernels::Fp8Blocks;

using f32_split = kernels::SplitF32;

using kernels::MatmulTile;

// For the kernels on the CUDA cores.
constexpr MatmulTile w8{.warps = 8, .blocks_per_sm = 4};
constexpr MatmulTile w32{.warps = 32};
constexpr MatmulTile m64_n128_r4{.tokens = 64, .rows = 128, .blocks_per_sm = 4};
constexpr MatmulTile m16_n128_k8{.tokens = 16, .rows = 128, .columns_per_step = 8, .warps = 4, .blocks_per_sm = 8};
constexpr MatmulTile m8_n32{.tokens = 8, .rows = 32, .blocks_per_sm = 2};

// For matmul_gemv. A launch may have fewer warps, and then two blocks may fit an SM.
constexpr MatmulTile m4_w16{.tokens = 4, .warps = 16};

// For matmul_warp_steps. A launch may have fewer warps.
constexpr MatmulTile m8_w16{.tokens = 8, .warps = 16};

// For matmul_few_rows. These need more than 99 KiB of shared memory.
constexpr MatmulTile m8_n32_w16{.tokens = 8, .rows = 32, .columns_per_step = 256, .warps = 16, .stages = 2};
constexpr MatmulTile m8_n112_w8{.tokens = 8, .rows = 112, .columns_per_step = 256, .warps = 8, .stages = 4};
constexpr MatmulTile m16_n32_w16{.tokens = 16, .rows = 32, .columns_per_step = 128, .warps = 16, .stages = 4};
constexpr MatmulTile m16_n112_w8{.tokens = 16, .rows = 112, .columns_per_step = 256, .warps = 8, .stages = 4};

// These fit 99 KiB.
constexpr MatmulTile m8_n64_w8{
    .tokens = 8, .rows = 64, .columns_per_step = 256, .warps = 8, .stages = 3, .blocks_per_sm = 2};
constexpr MatmulTile m8_n64_k128{
    .tokens = 8, .rows = 64, .columns_per_step = 128, .warps = 8, .stages = 5, .blocks_per_sm = 2};
constexpr MatmulTile m16_n64_k128{
    .tokens = 16, .rows = 64, .columns_per_step = 128, .warps = 8, .stages = 5, .blocks_per_sm = 2};

// These fit 64 KiB. Without cp.async more stages gain nothing.
constexpr MatmulTile m8_n64_w8_s1{.tokens = 8, .rows = 64, .columns_per_step = 256, .warps = 8, .stages = 1};
constexpr MatmulTile m16_n48_w8_s1{.tokens = 16, .rows = 48, .columns_per_step = 128, .warps = 8, .stages = 1};

// For matmul_warp_tiles. The first four fit 99 KiB, and the others 64.
constexpr MatmulTile m128_n128_s3{
    .tokens = 128, .rows = 128, .columns_per_step = 64, .warps = 8, .stages = 3, .blocks_per_sm = 2};
constexpr MatmulTile m64_n128_s4{.tokens = 64, .rows = 128, .columns_per_step = 64, .warps = 8, .stages = 4};
constexpr MatmulTile m64_n64_s4{.tokens = 64, .rows = 64, .columns_per_step = 64, .warps = 4, .stages = 4};
constexpr MatmulTile m16_n64_s8{.tokens = 16, .rows = 64, .columns_per_step = 64, .warps = 2, .stages = 8};
constexpr MatmulTile m128_n128_s2{
    .tokens = 128, .rows = 128, .columns_per_step = 32, .warps = 8, .stages = 2, .blocks_per_sm = 2};
constexpr MatmulTile m64_n128_s2{.tokens = 64, .rows = 128, .columns_per_step = 64, .warps = 8, .stages = 2};
constexpr MatmulTile m128_n128_s2_k32{.tokens = 128, .rows = 128, .columns_per_step = 32, .stages = 2};
constexpr MatmulTile m32_n64_s2{.tokens = 32, .rows = 64, .columns_per_step = 64, .warps = 4, .stages = 2};

// For matmul_warp_slabs. The first three fit 99 KiB, and the others 64.
constexpr MatmulTile m16_n32_d4_s4{.tokens = 16, .rows = 32, .stages = 4, .k_slices = 4};
constexpr MatmulTile m32_n64_d2_s4{.tokens = 32, .rows = 64, .stages = 4, .k_slices = 2};
constexpr MatmulTile m64_n128_d1_s4{.tokens = 64, .rows = 128, .stages = 4};
constexpr MatmulTile m8_n32_d4_s2{.tokens = 8, .rows = 32, .stages = 2, .k_slices = 4, .packed_stages = 1};
constexpr MatmulTile m32_n128_d1_s2{.tokens = 32, .rows = 128, .stages = 2, .packed_stages = 1};

// For matmul_tiles with a decoder. Each pipeline holds at most `steps` steps.
KL_PORTABLE constexpr MatmulTile decoding_tile(int tokens, int rows, int k_slices, int steps, int blocks_per_sm = 1) {
  MatmulTile tile{.tokens = tokens,
                  .rows = rows,
                  .warps = rows / kernels::kMmaRows * k_slices + kernels::kWarpgroupWarps,
                  .blocks_per_sm = blocks_per_sm,
                  .k_slices = k_slices,
                  .packed_stages = steps};
  tile.stages = steps * kernels::kKTilesPerStep / kernels::k_tiles_per_stage(tile);
  return tile;
}
constexpr MatmulTile m8_n32_d4_r2 = decoding_tile(8, 32, 4, 3, 2);
constexpr MatmulTile m8_n112_d2 = decoding_tile(8, 112, 2, 4);
constexpr MatmulTile m8_n112_d1_r2 = decoding_tile(8, 112, 1, 4, 2);
constexpr MatmulTile m16_n32_d4_r2 = decoding_tile(16, 32, 4, 3, 2);
constexpr MatmulTile m16_n144_d2 = decoding_tile(16, 144, 2, 4);
constexpr MatmulTile m16_n256_d1 = decoding_tile(16, 256, 1, 4);
constexpr MatmulTile m32_n32_d2_r2 = decoding_tile(32, 32, 2, 3, 2);
constexpr MatmulTile m32_n128_d2 = decoding_tile(32, 128, 2, 3);
constexpr MatmulTile m32_n256_d1 = decoding_tile(32, 256, 1, 4);
constexpr MatmulTile m64_n64_d2 = decoding_tile(64, 64, 2, 3);
constexpr MatmulTile m64_n128_d2 = decoding_tile(64, 128, 2, 3);
constexpr MatmulTile m64_n256_d1 = decoding_tile(64, 256, 1, 3);
constexpr MatmulTile m128_n64_d2 = decoding_tile(128, 64, 2, 2);

// For matmul_tiles with any weights.
constexpr MatmulTile m256_n128{.tokens = 256, .rows = 128, .warps = 12, .stages = 4};
constexpr MatmulTile m128_n128{.tokens = 128, .rows = 128, .warps = 12, .stages = 8};

// For matmul_tiles without a decoder.
constexpr MatmulTile m128_n64{.tokens = 128, .rows = 64, .warps = 8, .stages = 8};
constexpr MatmulTile m64_n128{.tokens = 64, .rows = 128, .warps = 12, .stages = 8};
constexpr MatmulTile m64_n64{.tokens = 64, .rows = 64, .warps = 8, .stages = 12};
constexpr MatmulTile m16_n128{.tokens = 16, .rows = 128, .warps = 12, .stages = 11};
constexpr MatmulTile m16_n64{.tokens = 16, .rows = 64, .warps = 8, .stages = 20};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
