// The shapes of the sparse kernels' work. vocabulary.hpp names the tiles. `warps` and `blocks_per_sm` are a
// kernel's launch bounds.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

// For the kernels on the CUDA cores, and for the copies.
struct BandTile {
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For spmm_vectors.
struct SpmmTile {
  int column_bytes = 128;  // The bytes of each row of b that a warp takes.
  int stages = 1;          // The depth of each warp's cp.async pipeline.
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For the CSR kernels. A group of lanes reads one entry's row of b.
struct CsrTile {
  int chunks =
      1;  // The chunks of 16 aligned bytes that a lane loads of the row. With 0 it loads one value, at any stride.
  int warps = 8;
  int blocks_per_sm = 4;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For spmm_slabs, which holds a slab of b's rows in each stage.
struct SlabTile {
  int rows = 1808;  // Of all stages together. The launch decides their number.
  int most_stages = 3;
  int bands_per_warp = 2;
  int warps = 20;  // The last four are the producer.
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
  [[nodiscard]] KL_PORTABLE constexpr int bands() const { return (warps - 4) * bands_per_warp; }
};

// For spmm_stream.
struct StreamTile {
  int columns = 8;          // Of b, which are a layer's tokens.
  int tiles_in_flight = 2;  // The tiles of 16 rows that a warp has asked for and not yet multiplied.
  int warps = 16;           // The most. A launch has as many as its part of K needs.
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For sddmm_vectors.
struct SddmmTile {
  int entries_per_warp = 32;
  int bytes_per_step = 64;  // The bytes of K that a step loads for each entry: 64, or a cache line of 128.
  int steps_in_flight = 1;
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For sparse_softmax.
struct SoftmaxTile {
  int loads_in_flight = 1;  // The loads that a lane starts before it uses the first.
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For sparse_attention.
struct AttentionTile {
  int entries_per_warp = 32;
  int longest_head = 64;
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// For the tiled products. A block computes a_rows by b_rows of c = a * b^T.
struct PanelTile {
  int a_rows = 128;
  int b_rows = 128;
  int stages = 1;             // The depth of the block's pipeline.
  int k_tiles_per_group = 1;  // The k-tiles that one wgmma group of Hopper's 2:4 mainloop takes.
  int warps = 8;
  int blocks_per_sm = 1;

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

}  // namespace kernlet::kernels
