// The shape of one kernel's work. Like every .hpp here, host code and device code both read it.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet::kernels {

constexpr int kWarpSize = 32;

struct Tile {
  int tokens = 1;    // The most rows of x that a block takes.
  int rows = 1;      // The most rows of weights that a block takes.
  int columns = 1;   // What a warp takes of K in one step.
  int warps = 8;     // In a block.
  int stages = 1;    // Loads that each warp or thread keeps in flight.
  int resident = 1;  // Blocks that must fit a multiprocessor's registers.
  int depth = 1;     // Groups of warps that take turns along K.
  int slabs = 2;     // The most steps of stored weights that a warp keeps in flight.

  [[nodiscard]] KL_PORTABLE constexpr int threads() const { return warps * kWarpSize; }
};

// kl_report, which device code cannot include.
struct Report {
  static constexpr int kBadData = 5;
  enum Cause : u8 { kNotFinite = 1, kTooLarge, kBadTable, kBadIndex, kBadOrder, kBadCounts };
  int status;
  int cause;
  u64 position;
};

}  // namespace kernlet::kernels
