// An optimizer's moments in a byte each: bitsandbytes' dynamic maps, times a block's largest magnitude.
//
// A map has 0, 1, and between them seven decades. Each is cut into equal cells, twice as many as the one below, and a
// code stands for a cell's centre. A magnitude's rank counts the cells up to its own.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet::optimize {

constexpr int kBlock = 256;
constexpr int kCodeCount = 256;

template <bool kSigned>
struct MomentMap {
  static constexpr int kDecades = 7;
  static constexpr int kZero = kSigned ? 127 : 0;

  struct Levels {
    float of[kCodeCount];
  };

  static KL_PORTABLE constexpr Levels levels() {
    Levels levels{};
    for (int decade = 0, rank = 1; decade < kDecades; ++decade) {
      for (int cell = 0; cell < cells_in(decade); ++cell, ++rank) {
        const auto centre = static_cast<float>((0.1 + 0.9 * (cell + 0.5) / cells_in(decade)) * top_of(decade));
        if (kSigned) levels.of[kZero - rank] = -centre;
        levels.of[kZero + rank] = centre;
      }
    }
    levels.of[kCodeCount - 1] = 1;
    return levels;
  }

  // `share` is from -1 to 1. The signed map lacks -1. The other gives 0 only for 0, since a step divides by it.
  static KL_PORTABLE u32 code_of(float share) {
    const float magnitude = float_from_bits(magnitude_bits(share));
    const int rank = nearest_integer(rank_less_half<kDecades - 1>(magnitude));
    if (kSigned) return share < 0 ? greater(kZero - rank, 0) : kZero + rank;
    return share > 0 ? greater(rank, 1) : 0;
  }

 private:
  static KL_PORTABLE constexpr int cells_in(int decade) { return (kSigned ? 1 : 2) << decade; }
  static KL_PORTABLE constexpr double top_of(int decade) {
    double top = 1;
    for (int above = kDecades - 1; above > decade; --above) top /= 10;
    return top;
  }

  // In each decade the rank is a line, less steep than the one below. So everywhere it is the lowest of the lines.
  template <int kDecade>
  static KL_PORTABLE float rank_less_half(float magnitude) {
    constexpr double kNudge = 0x1p-10;  // A block's largest reaches the last code, however its share was rounded.
    constexpr double kCells = cells_in(kDecade);
    constexpr auto kSlope = static_cast<float>(kCells / 0.9 / top_of(kDecade));
    constexpr auto kStart = static_cast<float>(kCells - cells_in(0) + 1 - kCells / 9 - 0.5 + kNudge);
    const float own = rounded_sum(rounded_product(magnitude, kSlope), kStart);
    if constexpr (kDecade == 0) {
      return own;
    } else {
#ifdef __CUDA_ARCH__
      return fminf(own, rank_less_half<kDecade - 1>(magnitude));
#else
      return lesser(own, rank_less_half<kDecade - 1>(magnitude));
#endif
    }
  }
};

using FirstMap = MomentMap<true>;
using SecondMap = MomentMap<false>;

// Beyond this a moment counts as not finite, so that the reciprocal of every scale is a normal number.
constexpr float kLargestMoment = 0x1p125F;

// The scale for a block with this largest magnitude, and what turns its values into shares.
struct MomentScale {
  float scale;
  float factor;

  KL_PORTABLE explicit MomentScale(u32 largest_bits)
      : scale(scale_of_block(largest_bits)), factor(scale > 0 ? rounded_reciprocal(scale) : 0) {}
};

}  // namespace kernlet::optimize
