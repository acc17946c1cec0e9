// Each sub-block first gets the real-valued line that fits it best, from a few starting points refined by least
// squares. The largest scale and minimum set the super-block's d and dmin. Each sub-block then takes the best of the
// integer scales and minimums around its line.
//
// Sums run in four lanes in a fixed order, so the loops become vector code and still give the same bytes everywhere.
#include "core/cpu/quantize/k_search.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace kernlet::cpu {
namespace {

// A code stands for scale * code - minimum.
struct Line {
  float scale = 0;
  float minimum = 0;
};

// kLength values, with codes from kLowest to kHighest.
template <int kLength, int kLowest, int kHighest>
class SubBlock {
 public:
  struct Sums {
    float error;  // The sum of squared errors.
    float codes;
    float squares;   // The sum of the codes' squares.
    float products;  // The sum of code * value.
  };

  explicit SubBlock(const float* values) : values_(values) {}

  // The code to store. It gives up a step if a value of f16 would otherwise decode to infinity.
  [[nodiscard]] int final_code(const Line& line, float inverse, int i) const {
    const float nearest = code(line, inverse, i);
    const float decoded = line.scale * nearest - line.minimum;
    const int inwards = (decoded > 0) == (line.scale > 0) ? -1 : 1;
    const int step = outgrows_half(std::abs(values_[i]), std::abs(decoded)) ? inwards : 0;
    return std::clamp(static_cast<int>(nearest) + step, kLowest, kHighest);
  }

  [[nodiscard]] float code(const Line& line, float inverse, int i) const {
    const float steps = (values_[i] + line.minimum) * inverse;
    return static_cast<float>(nearest_integer(std::min<float>(std::max<float>(steps, kLowest), kHighest)));
  }

  static float inverse_of(const Line& line) { return std::abs(line.scale) >= 0x1p-100F ? 1 / line.scale : 0; }

  [[nodiscard]] Sums measure(const Line& line) const {
    const float inverse = inverse_of(line);
    float codes[kLength];
    float misses[kLength];
    for (int i = 0; i < kLength; ++i) {
      codes[i] = code(line, inverse, i);
      misses[i] = line.scale * codes[i] - line.minimum - values_[i];
    }
    return {sum([&](int i) { return misses[i] * misses[i]; }), sum([&](int i) { return codes[i]; }),
            sum([&](int i) { return codes[i] * codes[i]; }), sum([&](int i) { return codes[i] * values_[i]; })};
  }

  // The line of least squares through the codes that `line` gives. A minimum cannot be negative.
  [[nodiscard]] Line refit(const Line& line) const {
    const Sums s = measure(line);
    if constexpr (kLowest == 0) {
      const float total = sum([&](int i) { return values_[i]; });
      const float spread = kLength * s.squares - s.codes * s.codes;
      if (spread > 0) {
        const float scale = (kLength * s.products - s.codes * total) / spread;
        const float minimum = (scale * s.codes - total) / kLength;
        if (scale > 0 && minimum >= 0) return {scale, minimum};
      }
      if (!(s.products > 0)) return line;
    }
    return s.squares > 0 ? Line{s.products / s.squares, 0} : line;
  }

  // The index of the first candidate of least error.
  template <class Candidate>
  [[nodiscard]] int best_of(int count, const Candidate& candidate) const {
    int best = 0;
    float least = kLargestFloat;
    for (int index = 0; index < count; ++index) {
      const float error = measure(candidate(index)).error;
      if (error < least) best = index;
      least = std::min(least, error);
    }
    return best;
  }

  [[nodiscard]] Line fit() const {
    const auto [lowest, highest] = std::minmax_element(values_, values_ + kLength);
    std::array<Line, 9> lines;
    for (int index = 0; index < std::ssize(lines); ++index) {
      if constexpr (kLowest == 0) {
        // The starting points are a 3 x 3 grid: each end lies inside or outside the codes, in steps of 0.3 codes.
        const float minimum = std::max(-*lowest, 0.0F);
        const int below = index / 3;
        const int above = index % 3;
        const float scale = (*highest + minimum) / (kHighest + 0.3F * static_cast<float>(below + above - 1));
        lines[index] = refit({scale, std::max(minimum - 0.3F * (static_cast<float>(below) - 0.5F) * scale, 0.0F)});
      } else {
        // The largest magnitude goes to the side that has one code more. The starting points are 0.35 codes apart.
        const float extreme = -*lowest > *highest ? *lowest : *highest;
        lines[index] = refit({extreme / (kLowest + 0.35F * static_cast<float>(index - 2)), 0});
      }
    }
    return lines[best_of(std::ssize(lines), [&](int index) { return lines[index]; })];
  }

 private:
  template <class Term>
  static float sum(const Term& term) {
    float lanes[4] = {};
    for (int i = 0; i < kLength; i += 4) {
      for (int lane = 0; lane < 4; ++lane) lanes[lane] += term(i + lane);
    }
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }

  const float* values_;
};

// Stores d or dmin, such that `largest` is `count` times it. It is rounded up, so that a subnormal one is large enough.
float store_super_scale(u8* at, float largest, int count) {
  const float exact = largest / static_cast<float>(count);
  F16 d = F16::from(std::clamp(exact, -kLargestHalf, kLargestHalf));
  if (std::abs(d.widen()) < std::min(std::abs(exact), kLargestHalf)) ++d.bits;
  std::memcpy(at, &d, sizeof(d));
  return d.widen();
}

// The integer nearest to value / d, moved by `offset`.
int multiple_of(float d, float value, int offset, int lowest, int highest) {
  return std::clamp((d != 0 ? nearest_integer(value / d) : 0) + offset, lowest, highest);
}

// Zeroes the block. A faulty one gets NaN as its d, and is then complete.
template <class Format>
void start_block(u8* block, bool faulty) {
  std::memset(block, 0, Format::kBlockBytes);
  const F16 nan = F16::from(float_from_bits(kNanBits));
  if (faulty) std::memcpy(block + Format::kDAt, &nan, sizeof(nan));
}

template <class Format>
void search_with_minimums(const SuperBlock& values, bool faulty, u8* block) {
  using Run = SubBlock<kRunLength, 0, Format::kLargestCode>;
  constexpr int kLargest = Format::kLargestScale;
  start_block<Format>(block, faulty);
  if (faulty) return;

  std::array<Line, gguf::kSuperBlockRuns> lines;
  for (int run = 0; run < gguf::kSuperBlockRuns; ++run) lines[run] = Run(values[run]).fit();
  const float d = store_super_scale(block + Format::kDAt, std::ranges::max(lines, {}, &Line::scale).scale, kLargest);
  const float dmin =
      store_super_scale(block + Format::kDminAt, std::ranges::max(lines, {}, &Line::minimum).minimum, kLargest);

  for (int run = 0; run < gguf::kSuperBlockRuns; ++run) {
    // The candidates are a 3 x 3 grid around the nearest scale and minimum.
    const Run sub_block(values[run]);
    const auto scale = [&](int index) { return multiple_of(d, lines[run].scale, index / 3 - 1, 0, kLargest); };
    const auto minimum = [&](int index) { return multiple_of(dmin, lines[run].minimum, index % 3 - 1, 0, kLargest); };
    const auto line = [&](int index) {
      return Line{d * static_cast<float>(scale(index)), dmin * static_cast<float>(minimum(index))};
    };
    const int best = sub_block.best_of(3 * 3, line);
    Format::put_scale(block, run, scale(best), minimum(best));
    const Line chosen = line(best);
    const float inverse = Run::inverse_of(chosen);
    for (int i = 0; i < kRunLength; ++i) Format::put_code(block, run, i, sub_block.final_code(chosen, inverse, i));
  }
}

}  // namespace

void search_block(gguf::Q4K /*format*/, const SuperBlock& values, bool faulty, u8* block) {
  search_with_minimums<gguf::Q4K>(values, faulty, block);
}

void search_block(gguf::Q5K /*format*/, const SuperBlock& values, bool faulty, u8* block) {
  search_with_minimums<gguf::Q5K>(values, faulty, block);
}

void search_block(gguf::Q6K /*format*/, const SuperBlock& values, bool faulty, u8* block) {
  using gguf::Q6K;
  using HalfRun = SubBlock<Q6K::kSubBlock, -Q6K::kZero, Q6K::kZero - 1>;
  constexpr int kSubBlocks = gguf::kSuperBlock / Q6K::kSubBlock;
  start_block<Q6K>(block, faulty);
  if (faulty) return;
  const auto sub_block_at = [&](int index) { return HalfRun(&values[index / 2][index % 2 == 0 ? 0 : Q6K::kSubBlock]); };

  std::array<float, kSubBlocks> scales{};
  for (int index = 0; index < kSubBlocks; ++index) scales[index] = sub_block_at(index).fit().scale;
  const float d = store_super_scale(block + Q6K::kDAt, std::ranges::max(scales, {}, magnitude_bits), INT8_MIN);

  for (int index = 0; index < kSubBlocks; ++index) {
    // The candidates are the nearest scale and its two neighbours.
    const HalfRun sub_block = sub_block_at(index);
    const auto scale = [&](int offset) { return multiple_of(d, scales[index], offset - 1, INT8_MIN, INT8_MAX); };
    const auto line = [&](int offset) { return Line{d * static_cast<float>(scale(offset)), 0}; };
    const int best = sub_block.best_of(3, line);
    block[Q6K::kScalesAt + index] = static_cast<u8>(scale(best));
    const Line chosen = line(best);
    const float inverse = HalfRun::inverse_of(chosen);
    for (int i = 0; i < Q6K::kSubBlock; ++i)
      Q6K::put_code(block, index * Q6K::kSubBlock + i, sub_block.final_code(chosen, inverse, i) + Q6K::kZero);
  }
}

}  // namespace kernlet::cpu
