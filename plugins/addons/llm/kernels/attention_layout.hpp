// The tile and the shared memory of attention on the tensor cores. attention.cuh has the method.
//
// Shared memory holds an AttentionHeader, the queries, and a ring of stages, each a tile of keys or of values. Their
// rows are `head` values of 16 bits, and chunk c of row r lies at c ^ (r % 8). The epilogue reuses the last two for
// each warp's outputs of 16 rows.
#pragma once

#include "plugins/addons/llm/kernels/arguments.hpp"
#include "plugins/kernels/tensor_cores.hpp"

namespace kernlet::kernels {

constexpr int kMostTilesInSplit = 4096;

template <int kRows, int kWarps>
struct alignas(128) AttentionHeader {
  // A bit for each of the split's tiles of keys: whether the mask lets any through, and whether it is not all zeros.
  u32 is_live[kMostTilesInSplit / 32];
  u32 is_masked[kMostTilesInSplit / 32];
  const u8* mask_rows[kRows];
  float factors[kRows];  // From a row's products to its scores.
  float slopes[kRows];
  AttentionArguments::Total totals[kWarps][kMmaRows];
};

struct AttentionTile {
  int head;  // Narrower heads are padded with zeros.
  int row_warps = 1;
  int key_warps = 1;
  int warp_rows = kMmaRows;
  int warp_keys = 16;
  int stages = 2;  // An even number.
  int blocks_per_sm;

  [[nodiscard]] KL_PORTABLE constexpr int warps() const { return row_warps * key_warps; }
  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps() * kWarpSize; }
  [[nodiscard]] KL_PORTABLE constexpr int rows() const { return row_warps * warp_rows; }
  [[nodiscard]] KL_PORTABLE constexpr int keys() const { return key_warps * warp_keys; }
  [[nodiscard]] KL_PORTABLE constexpr int row_chunks() const { return head / 8; }
  // In floats. The padding spreads a warp's stores over the banks.
  [[nodiscard]] KL_PORTABLE constexpr int output_pitch() const { return head + 8; }
};

template <AttentionTile kTile>
constexpr int kAttentionSharedBytes = sizeof(AttentionHeader<kTile.rows(), kTile.warps()>) +
                                      greater((kTile.rows() + kTile.stages * kTile.keys()) * kTile.row_chunks() * 16,
                                              kTile.warps() * kMmaRows * kTile.output_pitch() * 4);

}  // namespace kernlet::kernels
