// The kinds of run that several formats unpack to. Scales and offsets are for each half of the run.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet {

constexpr int kHalfRun = kRunLength / 2;
constexpr int kRunNibbleBytes = kRunLength / 2;

using Bytes32 = Packed<kRunLength>;  // A byte for each code of a run.

// A value is scale * (code - kZero).
template <int kZero>
struct CentredRun {
  Bytes32 codes;
  float scales[2];
  [[nodiscard]] KL_PORTABLE float at(const float* /*table*/, int i) const {
    return rounded_product(scales[i / kHalfRun], difference_of(codes.byte(i), kZero));
  }
};

// A value is scale * code + offset.
struct OffsetRun {
  CentredRun<0> scaled;
  float offsets[2];
  [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
    return rounded_sum(scaled.at(table, i), offsets[i / kHalfRun]);
  }
};

// A value is scale * table[code]. The high nibble of a byte is the code kDistance columns after its low nibble's.
template <int kDistance>
struct TableRun {
  Packed<kRunNibbleBytes> nibbles;
  float scales[2];

  static KL_PORTABLE constexpr int slot_of(int i) {
    return 2 * (i / (2 * kDistance) * kDistance + i % kDistance) + i / kDistance % 2;
  }
  [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
    return rounded_product(scales[i / kHalfRun], table[nibbles.nibble(slot_of(i))]);
  }
};

}  // namespace kernlet
