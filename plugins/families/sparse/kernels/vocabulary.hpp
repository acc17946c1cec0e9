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

using kernels::AttentionTile, kernels::BandTile, kernels::CsrTile, kernels::PanelTile, kernels::SddmmTile,
    kernels::SlabTile, kernels::SoftmaxTile, kernels::SpmmTile, kernels::StreamTile;

constexpr BandTile w4{.warps = 4};
constexpr BandTile w8{.warps = 8, .blocks_per_sm = 4};

// A lane loads 16 or 32 bytes, or one value.
constexpr CsrTile b16{.chunks = 1};
constexpr CsrTile b16_r3{.chunks = 1, .blocks_per_sm = 3};
constexpr CsrTile b16_w32{.chunks = 1, .warps = 32, .blocks_per_sm = 1};
constexpr CsrTile b32_w32{.chunks = 2, .warps = 32, .blocks_per_sm = 1};
constexpr CsrTile e1{.chunks = 0};
constexpr CsrTile e1_w4{.chunks = 0, .warps = 4, .blocks_per_sm = 8};
constexpr CsrTile e1_w4_r5{.chunks = 0, .warps = 4, .blocks_per_sm = 5};

constexpr SlabTile b128_n256{};

constexpr StreamTile m8_s2{.columns = 8, .tiles_in_flight = 2};
constexpr StreamTile m16_s2{.columns = 16, .tiles_in_flight = 2};
constexpr StreamTile m16_s1{.columns = 16, .tiles_in_flight = 1};

// The last two fit 64 KiB of shared memory.
constexpr SpmmTile b128_w8_s2{.column_bytes = 128, .stages = 2, .warps = 8, .blocks_per_sm = 2};
constexpr SpmmTile b64_w8_s2{.column_bytes = 64, .stages = 2, .warps = 8, .blocks_per_sm = 2};
constexpr SpmmTile b128_w4_s1{.column_bytes = 128, .stages = 1, .warps = 4, .blocks_per_sm = 3};
constexpr SpmmTile b64_w4_s1{.column_bytes = 64, .stages = 1, .warps = 4, .blocks_per_sm = 3};

constexpr SddmmTile e32_s1{.entries_per_warp = 32, .steps_in_flight = 1, .blocks_per_sm = 3};
constexpr SddmmTile e32_s2{.entries_per_warp = 32, .steps_in_flight = 2, .blocks_per_sm = 2};
constexpr SddmmTile e32_b128{.entries_per_warp = 32, .bytes_per_step = 128, .blocks_per_sm = 2};

constexpr SoftmaxTile w4_s4{.loads_in_flight = 4, .warps = 4, .blocks_per_sm = 4};

constexpr AttentionTile e32_d64{.entries_per_warp = 32, .longest_head = 64, .blocks_per_sm = 2};
constexpr AttentionTile e16_d128{.entries_per_warp = 16, .longest_head = 128, .warps = 4, .blocks_per_sm = 3};

// As in matmul's tiles, m counts the dense operand's rows, and n the sparse one's. These are for spmm_warp_tiles.
constexpr PanelTile m128_n128_s3_r1{.a_rows = 128, .b_rows = 128, .stages = 3};
constexpr PanelTile m128_n128_s2_r1{.a_rows = 128, .b_rows = 128, .stages = 2};
constexpr PanelTile m32_n64_s8{.a_rows = 64, .b_rows = 32, .stages = 8, .warps = 4};

// These are for Hopper's spmm_tiles, where four of the warps are the producer.
constexpr PanelTile m16_n64_s24_d4{.a_rows = 64, .b_rows = 16, .stages = 24, .k_tiles_per_group = 4};
constexpr PanelTile m64_n128_s6{.a_rows = 128, .b_rows = 64, .stages = 6, .warps = 12};
constexpr PanelTile m256_n128{.a_rows = 128, .b_rows = 256, .stages = 4, .warps = 12};

}  // namespace kernlet::recipe
// NOLINTEND(readability-identifier-naming)
