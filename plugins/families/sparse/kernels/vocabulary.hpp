// The words and tiles of the sparse family's rows. A kernel is named after its row's words.
#pragma once

#include "plugins/families/sparse/kernels/arguments.hpp"
#include "plugins/kernels/vocabulary.hpp"

// NOLINTBEGIN(readability-identifier-naming)
namespace kernlet::recipe {

// Integers have either sign.
using i4 = kernels::Integers<4>;
using i8 = kernels::Integers<8>;
using i16 = kernels::Integers<16>;
using expanded = kernels::Expanded;
using two_of_four = kernels::TwoOfFour;

using kernels::SparseTile;
constexpr SparseTile w4{.warps = 4};
constexpr SparseTile w8{.warps = 8, .blocks_per_sm = 4};

// For spmm_vectors, by the bytes of a slab. The last two fit 64 KiB.
constexpr SparseTile b128_w8_s2{.columns = 128, .stages = 2, .blocks_per_sm = 2};
constexpr SparseTile b64_w8_s2{.columns = 64, .stages = 2, .blocks_per_sm = 2};
constexpr SparseTile b128_w4_s1{.columns = 128, .warps = 4, .blocks_per_sm = 3};
constexpr SparseTile b64_w4_s1{.columns = 64, .warps = 4, .blocks_per_sm = 3};

// For sddmm_vectors, by the entries that a warp takes at once, and for sparse_softmax.
constexpr SparseTile e32_s1{.rows = 32, .blocks_per_sm = 3};
constexpr SparseTile e32_s2{.rows = 32, .stages = 2, .blocks_per_sm = 2};
constexpr SparseTile e32_b128{.rows = 32, .columns = 128, .blocks_per_sm = 2};
constexpr SparseTile w4_s4{.warps = 4, .stages = 4, .blocks_per_sm = 4};

// For sparse_attention, also by the longest head.
constexpr SparseTile e32_d64{.rows = 32, .columns = 64, .blocks_per_sm = 2};
constexpr SparseTile e16_d128{.rows = 16, .columns = 128, .warps = 4, .blocks_per_sm = 3};

// For spmm_warp_tiles.
constexpr SparseTile m128_n128_s3_r1{.tokens = 128, .rows = 128, .stages = 3};
constexpr SparseTile m128_n128_s2_r1{.tokens = 128, .rows = 128, .stages = 2};
constexpr SparseTile m32_n64_s8{.tokens = 32, .rows = 64, .warps = 4, .stages = 8};

// For spmm_tiles.
constexpr SparseTile m16_n64_s24_d4{.tokens = 16, .rows = 64, .stages = 24, .depth = 4};
constexpr SparseTile m64_n128_s6{.tokens = 64, .rows = 128, .warps = 12, .stages = 6};
constexpr SparseTile m256_n128{.tokens = 256, .rows = 128, .warps = 12, .stages = 4};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
