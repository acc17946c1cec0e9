// Each group first gets the real-valued line that fits it best, from a few starting points refined by least squares.
// The largest of those set the block's f16 units. Each group then takes the best of the integers around its line.
//
// Sums run in four lanes in a fixed order, so the loops become vector code and still give the same bytes everywhere.
#include "core/cpu/quantize/k_search.hpp"

#include <algorithm>
#include <array>
#include <cmath>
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
class Group {
 public:
  struct Sums {
    float error;  // Squared.
    float codes;
    float squares;   // Of the codes.
    float products;  // Of code and value.
  };

  explicit Group(const float* values) : values_(values) {}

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

  // Of `count` candidates, the first of least error.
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
        // Each end may be let fall a little outside the codes.
        const float minimum = std::max(-*lowest, 0.0F);
        const int below = index / 3;
        const int above = index % 3;
        const float scale = (*highest + minimum) / (kHighest + 0.3F * static_cast<float>(below + above - 1));
        lines[index] = refit({scale, std::max(minimum - 0.3F * (static_cast<float>(below) - 0.5F) * scale, 0.0F)});
      } else {
        // The largest magnitude goes to the side that has one code more.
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

// Stores the unit of which `largest` is `count`. It is rounded up, so that a subnormal one is still large enough.
float store_unit(u8* at, float largest, int count) {
  const float exact = largest / static_cast<float>(count);
  F16 unit = F16::from(std::clamp(exact, -kLargestHalf, kLargestHalf));
  if (std::abs(unit.widen()) < std::min(std::abs(exact), kLargestHalf)) ++unit.bits;
  std::memcpy(at, &unit, sizeof(unit));
  return unit.widen();
}

int units_in(float value, float unit, int offset, int lowest, int highest) {
  return std::clamp((unit != 0 ? nearest_integer(value / unit) : 0) + offset, lowest, highest);
}

// True if the block is done, with NaN as the unit at `unit_at`.
template <class Format>
bool clear(u8* block, bool faulty, int unit_at) {
  std::memset(block, 0, Format::kBlockBytes);
  const F16 nan = F16::from(float_from_bits(kNanBits));
  if (faulty) std::memcpy(block + unit_at, &nan, sizeof(nan));
  return faulty;
}

template <int kBits>
void search_with_minimums(const SuperBlock& values, bool faulty, u8* block) {
  using Format = gguf::WithMinimums<kBits>;
  using Run = Group<kRunLength, 0, (1 << kBits) - 1>;
  constexpr int kRuns = 8;
  constexpr int kLargest = 63;
  if (clear<Format>(block, faulty, 0)) return;

  std::array<Line, kRuns> lines;
  for (int run = 0; run < kRuns; ++run) lines[run] = Run(values[run]).fit();
  const float scale_unit = store_unit(block, std::ranges::max(lines, {}, &Line::scale).scale, kLargest);
  const float minimum_unit = store_unit(block + 2, std::ranges::max(lines, {}, &Line::minimum).minimum, kLargest);

  for (int run = 0; run < kRuns; ++run) {
    const Run group(values[run]);
    const auto scale = [&](int index) { return units_in(lines[run].scale, scale_unit, index / 3 - 1, 0, kLargest); };
    const auto minimum = [&](int index) {
      return units_in(lines[run].minimum, minimum_unit, index % 3 - 1, 0, kLargest);
    };
    const auto line = [&](int index) {
      return Line{scale_unit * static_cast<float>(scale(index)), minimum_unit * static_cast<float>(minimum(index))};
    };
    const int best = group.best_of(9, line);
    if (run < 4) {
      block[4 + run] = scale(best);
      block[8 + run] = minimum(best);
    } else {
      block[run] |= scale(best) >> 4 << 6;
      block[4 + run] |= minimum(best) >> 4 << 6;
      block[8 + run] = (scale(best) & 15) | (minimum(best) & 15) << 4;
    }
    const Line chosen = line(best);
    const float inverse = Run::inverse_of(chosen);
    for (int i = 0; i < kRunLength; ++i) {
      const int code = group.final_code(chosen, inverse, i);
      block[Format::kNibblesAt + run / 2 * 32 + i] |= (code & 15) << (run % 2 * 4);
      if constexpr (kBits == 5) block[16 + i] |= code >> 4 << run;
    }
  }
}

}  // namespace

void search_block(gguf::Q4K /*format*/, const SuperBlock& values, bool faulty, u8* block) {
  search_with_minimums<4>(values, faulty, block);
}

void search_block(gguf::Q5K /*format*/, const SuperBlock& values, bool faulty, u8* block) {
  search_with_minimums<5>(values, faulty, block);
}

void search_block(gguf::Q6K /*format*/, const SuperBlock& values, bool faulty, u8* block) {
  constexpr int kLength = 16;
  constexpr int kGroups = 16;
  using Half = Group<kLength, -32, 31>;
  if (clear<gguf::Q6K>(block, faulty, 208)) return;
  const auto group_at = [&](int index) { return Half(&values[index / 2][index % 2 == 0 ? 0 : kLength]); };

  std::array<float, kGroups> scales{};
  for (int index = 0; index < kGroups; ++index) scales[index] = group_at(index).fit().scale;
  const float unit = store_unit(block + 208, std::ranges::max(scales, {}, magnitude_bits), -128);

  for (int index = 0; index < kGroups; ++index) {
    const Half group = group_at(index);
    const auto scale = [&](int offset) { return units_in(scales[index], unit, offset - 1, -128, 127); };
    const auto line = [&](int offset) { return Line{unit * static_cast<float>(scale(offset)), 0}; };
    const int best = group.best_of(3, line);
    block[192 + index] = static_cast<u8>(scale(best));
    const Line chosen = line(best);
    const float inverse = Half::inverse_of(chosen);
    for (int i = 0; i < kLength; ++i) {
      const int code = group.final_code(chosen, inverse, i) + 32;
      const int at = index * kLength + i;
      block[at / 128 * 64 + at % 64] |= (code & 15) << (at / 64 % 2 * 4);
      block[128 + at / 128 * 32 + at % 32] |= code >> 4 << (at / 32 % 4 * 2);
    }
  }
}

}  // namespace kernlet::cpu
