// The inner loops of encoding and decoding.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::cpu {

// The values that share a scale, in whole runs, and where they are in x. A flat format's tensor is one row.
struct EncodedBlock {
  i64 index;
  i64 row;
  i64 column;
  i64 rows;
  i64 columns;
};

struct EncoderInput {
  const void* data;
  int dtype;
  i64 stride;
  const float* given;  // The table, or the tensor's largest magnitude.
};

// Returns false if it leaves the block to the reference, as it does for a fault and for other rare cases.
using BlockEncoder = bool (*)(const EncoderInput& x, const Weights& w, const EncodedBlock& block);

// Runs of any format, with a byte for each code, and a scale and an offset for each half of a run.
struct UnpackedRuns {
  static constexpr int kMostRuns = 16;
  static constexpr int kHalf = kRunLength / 2;

  enum class Rule : u8 {
    kCentred,  // scale * (code - offset)
    kOffset,   // scale * code + offset
    kInt8,     // (code - 128) * scale / 127
    kOf16,     // table[code] * scale
    kOf256,    // table[code] * scale, for a table of 256.
  };

  alignas(64) u8 codes[kMostRuns * kRunLength];
  float scales[2 * kMostRuns];
  float offsets[2 * kMostRuns];
  Rule rule;
};

using UnpackRuns = void (*)(const Weights& w, i64 row, i64 column, int count, UnpackedRuns& runs);
// Returns null if only the reference decodes this tensor.
UnpackRuns unpacker_for(const Weights& w);

using ExpandRuns = void (*)(const UnpackedRuns& runs, int run_count, const float* table, float* out);

}  // namespace kernlet::cpu
