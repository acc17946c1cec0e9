// The words that every recipe may use for a row's decoder, type and tile. A kernel is named after its row's words.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"
#include "core/formats/formats.hpp"
#include "plugins/families/matmul/kernels/few_rows_layout.hpp"
#include "plugins/families/matmul/kernels/tiles_layout.hpp"
#include "plugins/families/sparse/kernels/arguments.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

using f32 = F32;
using f64 = F64;
using f16 = F16;
using bf16 = Bf16;

// For a kernel that takes every type at run time, or that has no use for a format.
struct each {
  static constexpr int kDtype = 0;
};

using nf4 = Nf4;
using fp4 = Fp4;
using map8 = Map8;
using int8 = RowInt8;
using int4_grouped = Grouped<4>;
using int8_grouped = Grouped<8>;
using fp8_e4m3 = Fp8E4m3;
using fp8_e5m2 = Fp8E5m2;
using mxfp4 = Mxfp4;
using q4_0 = gguf::Q40;
using q4_1 = gguf::Q41;
using q5_0 = gguf::Q50;
using q5_1 = gguf::Q51;
using q8_0 = gguf::Q80;
using q2_k = gguf::Q2K;
using q3_k = gguf::Q3K;
using q4_k = gguf::Q4K;
using q5_k = gguf::Q5K;
using q6_k = gguf::Q6K;
using iq4_nl = gguf::Iq4Nl;
using iq4_xs = gguf::Iq4Xs;
using mxfp4_gguf = gguf::Mxfp4;

// NF4 and FP4, told apart at run time.
using table4 = Table4;
using table4_by32 = kernels::NibbleLayout<32>;
using table4_by64 = kernels::NibbleLayout<64>;
// Plain weights, or a decoded panel.
using dense = kernels::Dense;
using transposed = kernels::Transposed;
using long_int8 = kernels::LongInt8;
using fp8_e4m3_blocks = kernels::Fp8Blocks;
using input_int8 = InputInt8;
// For the sparse kernels. Integers have either sign.
using i4 = kernels::Integers<4>;
using i8 = kernels::Integers<8>;
using i16 = kernels::Integers<16>;
using expanded = kernels::Expanded;
using two_of_four = kernels::TwoOfFour;

using kernels::Tile;
constexpr Tile w8{.warps = 8, .resident = 4};
constexpr Tile w16{.warps = 16, .resident = 2};
constexpr Tile w32{.warps = 32};
constexpr Tile runs8{.stages = 8};
constexpr Tile w8_s8_r3{.warps = 8, .stages = 8, .resident = 3};
constexpr Tile m64_n128_r4{.tokens = 64, .rows = 128, .resident = 4};
constexpr Tile m16_n128_k8{.tokens = 16, .rows = 128, .columns = 8, .warps = 4, .resident = 8};
constexpr Tile m8_n32{.tokens = 8, .rows = 32, .resident = 2};

// For the compressor.
constexpr Tile w4{.warps = 4};
constexpr Tile w4_r4{.warps = 4, .resident = 4};
constexpr Tile w8_r2{.warps = 8, .resident = 2};
constexpr Tile w8_d2{.warps = 8, .resident = 4, .depth = 2};
constexpr Tile w8_s0{.warps = 8, .stages = 0};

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

// For matmul_warp_tiles. The first four fit 99 KiB, and the others 64.
constexpr Tile m128_n128_s3{.tokens = 128, .rows = 128, .columns = 64, .warps = 8, .stages = 3, .resident = 2};
constexpr Tile m64_n128_s4{.tokens = 64, .rows = 128, .columns = 64, .warps = 8, .stages = 4};
constexpr Tile m64_n64_s4{.tokens = 64, .rows = 64, .columns = 64, .warps = 4, .stages = 4};
constexpr Tile m16_n64_s8{.tokens = 16, .rows = 64, .columns = 64, .warps = 2, .stages = 8};
constexpr Tile m128_n128_s2{.tokens = 128, .rows = 128, .columns = 32, .warps = 8, .stages = 2, .resident = 2};
constexpr Tile m64_n128_s2{.tokens = 64, .rows = 128, .columns = 64, .warps = 8, .stages = 2};
constexpr Tile m128_n128_s2_k32{.tokens = 128, .rows = 128, .columns = 32, .stages = 2};
constexpr Tile m32_n64_s2{.tokens = 32, .rows = 64, .columns = 64, .warps = 4, .stages = 2};

// For matmul_warp_slabs. The first three fit 99 KiB, and the others 64.
constexpr Tile m16_n32_d4_s4{.tokens = 16, .rows = 32, .stages = 4, .depth = 4};
constexpr Tile m32_n64_d2_s4{.tokens = 32, .rows = 64, .stages = 4, .depth = 2};
constexpr Tile m64_n128_d1_s4{.tokens = 64, .rows = 128, .stages = 4};
constexpr Tile m8_n32_d4_s2{.tokens = 8, .rows = 32, .stages = 2, .depth = 4, .slabs = 1};
constexpr Tile m32_n128_d1_s2{.tokens = 32, .rows = 128, .stages = 2, .slabs = 1};

// For matmul_tiles with a decoder. `steps` is the most that its rings hold.
KL_PORTABLE constexpr Tile decoding_tile(int tokens, int rows, int depth, int steps, int resident = 1) {
  Tile tile{.tokens = tokens,
            .rows = rows,
            .warps = rows / kernels::kMmaRows * depth + 4,
            .resident = resident,
            .depth = depth,
            .slabs = steps};
  tile.stages = steps * kernels::kKTilesPerStep / kernels::k_tiles_per_stage(tile);
  return tile;
}
constexpr Tile m8_n32_d4_r2 = decoding_tile(8, 32, 4, 3, 2);
constexpr Tile m8_n112_d2 = decoding_tile(8, 112, 2, 4);
constexpr Tile m8_n112_d1_r2 = decoding_tile(8, 112, 1, 4, 2);
constexpr Tile m16_n32_d4_r2 = decoding_tile(16, 32, 4, 3, 2);
constexpr Tile m16_n112_d2 = decoding_tile(16, 112, 2, 4);
constexpr Tile m16_n256_d1 = decoding_tile(16, 256, 1, 4);
constexpr Tile m32_n32_d2_r2 = decoding_tile(32, 32, 2, 3, 2);
constexpr Tile m32_n128_d2 = decoding_tile(32, 128, 2, 3);
constexpr Tile m32_n256_d1 = decoding_tile(32, 256, 1, 4);
constexpr Tile m64_n64_d2 = decoding_tile(64, 64, 2, 3);
constexpr Tile m64_n128_d2 = decoding_tile(64, 128, 2, 3);
constexpr Tile m64_n256_d1 = decoding_tile(64, 256, 1, 3);
constexpr Tile m128_n64_d2 = decoding_tile(128, 64, 2, 2);

// For matmul_tiles with any weights.
constexpr Tile m256_n128{.tokens = 256, .rows = 128, .warps = 12, .stages = 4};
constexpr Tile m128_n128{.tokens = 128, .rows = 128, .warps = 12, .stages = 8};

// For matmul_tiles without a decoder.
constexpr Tile m128_n64{.tokens = 128, .rows = 64, .warps = 8, .stages = 8};
constexpr Tile m64_n128{.tokens = 64, .rows = 128, .warps = 12, .stages = 8};
constexpr Tile m64_n64{.tokens = 64, .rows = 64, .warps = 8, .stages = 12};
constexpr Tile m16_n128{.tokens = 16, .rows = 128, .warps = 12, .stages = 11};
constexpr Tile m16_n64{.tokens = 16, .rows = 64, .warps = 8, .stages = 20};

// For spmm_vectors, by the bytes of a slab. The last two fit 64 KiB.
constexpr Tile b128_w8_s2{.columns = 128, .stages = 2, .resident = 2};
constexpr Tile b64_w8_s2{.columns = 64, .stages = 2, .resident = 2};
constexpr Tile b128_w4_s1{.columns = 128, .warps = 4, .resident = 3};
constexpr Tile b64_w4_s1{.columns = 64, .warps = 4, .resident = 3};

// For sddmm_vectors, by the entries that a warp takes at once, and for sparse_softmax.
constexpr Tile e32_s1{.rows = 32, .resident = 3};
constexpr Tile e32_s2{.rows = 32, .stages = 2, .resident = 2};
constexpr Tile e32_b128{.rows = 32, .columns = 128, .resident = 2};
constexpr Tile w4_s4{.warps = 4, .stages = 4, .resident = 4};

// For sparse_attention, also by the longest head.
constexpr Tile e32_d64{.rows = 32, .columns = 64, .resident = 2};
constexpr Tile e16_d128{.rows = 16, .columns = 128, .warps = 4, .resident = 3};

// For spmm_warp_tiles.
constexpr Tile m128_n128_s3_r1{.tokens = 128, .rows = 128, .stages = 3};
constexpr Tile m128_n128_s2_r1{.tokens = 128, .rows = 128, .stages = 2};
constexpr Tile m32_n64_s8{.tokens = 32, .rows = 64, .warps = 4, .stages = 8};

// For spmm_tiles.
constexpr Tile m16_n64_s24_d4{.tokens = 16, .rows = 64, .stages = 24, .depth = 4};
constexpr Tile m64_n128_s6{.tokens = 64, .rows = 128, .warps = 12, .stages = 6};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
