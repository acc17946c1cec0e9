// The lines that are tried at once for a sub-block, and what the search's inner loops find out about them.
#pragma once

#include "core/formats/gguf_grids.hpp"
#include "core/formats/search/scheme.hpp"

namespace kernlet::search {

// The sums are weighted, and in units of each line's scale. A step is level - zero, and a miss the value less that.
struct Lines {
  float scales[kLines];
  float zeros[kLines];
  float errors[kLines];  // Until `solve`, the sum of the squared misses.
  float misses[kLines];
  float steps[kLines];
  float products[kLines];  // Of miss and step.
  float squares[kLines];   // Of the steps.
  float weight;
};

// What `solve` may change to lower the error of the levels that each line gave.
enum class Freedom : u8 { kNone, kScale, kPositiveZero, kAnyZero };

KL_PORTABLE const u32* points_of(const Codebook& book) {
  return book.grid_points == 256 ? gguf::kPoints<gguf::Iq3XxsGrid>.of : gguf::kPoints<gguf::Iq3SGrid>.of;
}

// The inner loops, as a CPU's variant has them. lanes.hpp says what they do.
struct Loops {
  void (*add_sums)(const Codebook& book, const float* values, const float* weights, int count, Lines& lines);
  void (*solve)(Freedom freedom, Lines& lines);
  void (*round_run)(const Codebook& book, Line line, const float* values, int* ranks);
  void (*find_points)(const Codebook& book, const float* magnitudes, const float* weights, const float* scales,
                      int count, int* points);
};

}  // namespace kernlet::search
