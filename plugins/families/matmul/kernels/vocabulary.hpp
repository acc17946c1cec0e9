// The words and tiles of the matmul family's rows. A kernel is named after its row's words.
//
// A tile's name gives m (tokens) and n (rows), and then what tells it from its neighbours: k (columns_per_step),
// w (warps), d (k_slices), s (stages) and r (blocks_per_sm).
#pragma once

#include "plugins/families/matmul/kernels/dots_layout.hpp"
#include "plugins/families/matmul/kernels/few_rows_layout.hpp"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/kernels/vocabulary.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

// NF4 or FP4 for matmul_few_rows, with a scale for each 32 or 64 columns.
using table4_by32 = kernels::NibbleLayout<32>;
using table4_by64 = kernels::NibbleLayout<64>;

using dense_bf16 = kernels::PlainBf16;
using table8 = kernels::Table8;

using long_int8 = kernels::LongInt8;
using fp8_e4m3_blocks = kernels::Fp8Blocks;

using f32_split = kernels::SplitF32;

using kernels::MatmulTile;

// For the kernels on the CUDA cores.
constexpr MatmulTile w8{.warps = 8, .blocks_per_sm = 4};
constexpr MatmulTile w16{.warps = 16, .blocks_per_sm = 2};
constexpr MatmulTile w32{.warps = 32};
constexpr MatmulTile m64_n128_r4{.tokens = 64, .rows = 128, .blocks_per_sm = 4};
constexpr MatmulTile m16_n128_k8{.tokens = 16, .rows = 128, .columns_per_step = 8, .warps = 4, .blocks_per_sm = 8};
constexpr MatmulTile m8_n32{.tokens = 8, .rows = 32, .blocks_per_sm = 2};

// For matmul_gemv. A launch may have fewer warps, and then two blocks may fit an SM.
constexpr MatmulTile m4_w16{.tokens = 4, .warps = 16, .stages = 2};
constexpr MatmulTile m4_w12_s1{.tokens = 4, .warps = 12};  // Its registers hold a slab.

// For matmul_dots.
constexpr MatmulTile m1_n16{.tokens = 1, .rows = 16, .warps = 4, .blocks_per_sm = 4};
constexpr MatmulTile m4_n16{.tokens = 4, .rows = 16, .warps = 4, .blocks_per_sm = 3};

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

// For matmul_warp_tiles. `columns` is a K slice's part of a step.
KL_PORTABLE constexpr MatmulTile plain_tile(int tokens, int rows, int warps, int warp_rows, int k_slices, int columns,
                                            int stages, int blocks_per_sm) {
  return {.tokens = tokens,
          .rows = rows,
          .columns_per_step = k_slices * columns,
          .warps = warps,
          .stages = stages,
          .blocks_per_sm = blocks_per_sm,
          .k_slices = k_slices,
          .warp_rows = warp_rows};
}
// These fit 99 KiB, but for the last.
constexpr MatmulTile m16_n32_d4_s4 = plain_tile(16, 32, 4, 32, 4, 64, 4, 2);
constexpr MatmulTile m16_n64_d2_s4 = plain_tile(16, 64, 4, 32, 2, 64, 4, 2);
constexpr MatmulTile m32_n64_d2_s4 = plain_tile(32, 64, 4, 32, 2, 64, 4, 2);
constexpr MatmulTile m64_n64_d2_s3 = plain_tile(64, 64, 4, 32, 2, 64, 3, 2);
constexpr MatmulTile m64_n128_s4 = plain_tile(64, 128, 8, 32, 1, 64, 4, 1);
constexpr MatmulTile m128_n128_s3 = plain_tile(128, 128, 8, 32, 1, 64, 3, 1);
constexpr MatmulTile m128_n128_w4_s3 = plain_tile(128, 128, 4, 64, 1, 64, 3, 2);
constexpr MatmulTile m128_n256_k32_s4 = plain_tile(128, 256, 8, 64, 1, 32, 4, 1);
constexpr MatmulTile m128_n256_s3 = plain_tile(128, 256, 8, 64, 1, 64, 3, 1);
// These fit 64 KiB, and the last two 48. Without cp.async more stages gain nothing.
constexpr MatmulTile m16_n32_d4_s2 = plain_tile(16, 32, 4, 32, 4, 64, 2, 3);
constexpr MatmulTile m16_n64_d2_s2 = plain_tile(16, 64, 4, 32, 2, 64, 2, 3);
constexpr MatmulTile m64_n64_d2_s2 = plain_tile(64, 64, 8, 32, 2, 64, 2, 1);
constexpr MatmulTile m64_n128_s2 = plain_tile(64, 128, 8, 32, 1, 64, 2, 1);
constexpr MatmulTile m128_n128_s2 = plain_tile(128, 128, 8, 32, 1, 64, 2, 1);
constexpr MatmulTile m32_n64_s2 = plain_tile(32, 64, 4, 32, 1, 64, 2, 3);
constexpr MatmulTile m128_n128_s2_k32 = plain_tile(128, 128, 8, 32, 1, 32, 2, 1);

// For matmul_warp_slabs. `columns` is the most in a stage of x.
KL_PORTABLE constexpr MatmulTile slabs_tile(int tokens, int rows, int warp_rows, int k_slices, int columns,
                                            int blocks_per_sm) {
  return {.tokens = tokens,
          .rows = rows,
          .columns_per_step = columns,
          .warps = rows / warp_rows * k_slices,
          .stages = columns == kernels::kStepColumns ? 2 : 3,
          .blocks_per_sm = blocks_per_sm,
          .k_slices = k_slices,
          .warp_rows = warp_rows};
}
constexpr MatmulTile m16_n16_w8 = slabs_tile(16, 16, 16, 8, 128, 2);
constexpr MatmulTile m16_n32_w8 = slabs_tile(16, 32, 16, 4, 128, 2);
constexpr MatmulTile m16_n64_w8 = slabs_tile(16, 64, 16, 2, 256, 2);
constexpr MatmulTile m32_n64_w8 = slabs_tile(32, 64, 16, 2, 128, 2);
constexpr MatmulTile m64_n128_w4 = slabs_tile(64, 128, 32, 1, 64, 2);
constexpr MatmulTile m64_n128_w8 = slabs_tile(64, 128, 32, 2, 64, 1);
constexpr MatmulTile m128_n128_w4 = slabs_tile(128, 128, 32, 1, 64, 2);
constexpr MatmulTile m128_n256_w8 = slabs_tile(128, 256, 32, 1, 64, 1);

KL_PORTABLE constexpr MatmulTile for_turing(MatmulTile tile) {
  tile.stages = 2;
  tile.shared_kibibytes = 64;
  return tile;
}
constexpr MatmulTile m16_n16_w4_s2 = for_turing(slabs_tile(16, 16, 16, 4, 64, 2));
constexpr MatmulTile m16_n64_w4_s2 = for_turing(slabs_tile(16, 64, 16, 1, 128, 3));
constexpr MatmulTile m16_n32_w8_s2 = for_turing(m16_n32_w8);
constexpr MatmulTile m16_n64_w8_s2 = for_turing(m16_n64_w8);
constexpr MatmulTile m32_n128_w8_s2 = for_turing(slabs_tile(32, 128, 16, 1, 64, 2));
constexpr MatmulTile m64_n64_w4_s2 = for_turing(slabs_tile(64, 64, 16, 1, 64, 2));
constexpr MatmulTile m64_n128_w4_s2 = for_turing(m64_n128_w4);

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
