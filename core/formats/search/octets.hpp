// Rounds eight values to two points of a grid and their signs.
#pragma once

#include "core/formats/search/lines.hpp"

namespace kernlet::search {

struct SignedOctet {
  float magnitudes[kOctetLength];  // One is negative if parity has given it the wrong sign.
  u32 signs = 0;

  KL_PORTABLE SignedOctet(const Codebook& book, const float* values, const float* weights) {
    int cheapest = 0;
    float least = kLargestFloat;
    KL_NO_UNROLL
    for (int i = 0; i < kOctetLength; ++i) {
      magnitudes[i] = float_from_bits(magnitude_bits(values[i]));
      signs |= values[i] < 0 ? 1U << i : 0;
      const float cost = rounded_product(weights[i], magnitudes[i]);
      if (cost < least) cheapest = i;
      least = lesser(least, cost);
    }
    if (!book.has_parity || parity_of(signs) == 0) return;
    signs ^= 1U << cheapest;
    magnitudes[cheapest] = -magnitudes[cheapest];
  }
};

KL_PORTABLE float level_in(const Codebook& book, int point, int index) {
  return static_cast<float>((points_of(book)[point] >> 8 * index) & 127);
}

// The nearest octet at one scale.
struct RoundedOctet {
  int points[2];
  u32 signs;

  template <class AnyLoops>
  KL_PORTABLE RoundedOctet(const AnyLoops& loops, const Codebook& book, const float* values, const float* weights,
                           float scale) {
    const SignedOctet octet(book, values, weights);
    signs = octet.signs;
    loops.find_points(book, octet.magnitudes, weights, &scale, 1, &points[0]);
    loops.find_points(book, octet.magnitudes + kPointLength, weights + kPointLength, &scale, 1, &points[1]);
  }

  [[nodiscard]] KL_PORTABLE float level(const Codebook& book, int index) const {
    const float magnitude = level_in(book, points[index / kPointLength], index % kPointLength);
    return (signs >> index & 1) != 0 ? -magnitude : magnitude;
  }
};

// As Lanes::add_sums, for the first `line_count` lines.
template <class AnyLoops>
KL_PORTABLE void add_grid_sums(const AnyLoops& loops, const Codebook& book, const float* values, const float* weights,
                               int count, int line_count, Lines& lines) {
  KL_NO_UNROLL
  for (int first = 0; first < count; first += kOctetLength) {
    const SignedOctet octet(book, values + first, weights + first);
    KL_NO_UNROLL
    for (int half = 0; half < kOctetLength; half += kPointLength) {
      int points[kLines];
      loops.find_points(book, octet.magnitudes + half, weights + first + half, lines.scales, line_count, points);
      KL_NO_UNROLL
      for (int line = 0; line < line_count; ++line) {
        const float inverse = 1 / lines.scales[line];
        for (int i = 0; i < kPointLength; ++i) {
          const float step = level_in(book, points[line], i);
          const float miss = rounded_product(octet.magnitudes[half + i], inverse) - step;
          const float weight = weights[first + half + i];
          lines.errors[line] += rounded_product(rounded_product(weight, miss), miss);
          lines.products[line] += rounded_product(rounded_product(weight, miss), step);
          lines.squares[line] += rounded_product(rounded_product(weight, step), step);
        }
      }
    }
  }
}

}  // namespace kernlet::search
