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
  // `dither` is added to the rank before it is rounded.
  static KL_PORTABLE u32 code_of(float share, float dither) {
    return code_from(share, dither, lowest_line<kDecades - 1>(float_from_bits(magnitude_bits(share))));
  }

  // In each decade the rank less a half is a line, less steep than the one below. So everywhere it is the lowest of
  // them.
  struct Line {
    float slope;
    float start;

    [[nodiscard]] KL_PORTABLE float at(float magnitude) const {
      return rounded_sum(rounded_product(magnitude, slope), start);
    }
  };

  // Only two can be the lowest between one power of two and the next. The first entry also serves all smaller shares.
  static constexpr int kBinades = 32;
  struct alignas(16) TwoLines {
    Line own;
    Line next;
  };
  struct Binades {
    TwoLines of[kBinades];
  };

  static KL_PORTABLE constexpr Binades binades() {
    Binades binades{};
    double bottom = 1;
    for (int index = kBinades - 1, decade = kDecades - 1; index >= 0; --index, bottom /= 2) {
      if (decade > 0 && bottom < top_of(decade - 1)) --decade;
      binades.of[index] = {line_of(decade), line_of(lesser(decade + 1, kDecades - 1))};
    }
    return binades;
  }

  // The same code by a table of binades, which is faster on a GPU than seven lines.
  static KL_PORTABLE u32 code_of(float share, float dither, const Binades& table) {
    constexpr u32 kLeastExponent = 128 - kBinades;
    const auto lines = table.of[greater(magnitude_bits(share) >> 23, kLeastExponent) - kLeastExponent];
    const float magnitude = float_from_bits(magnitude_bits(share));
    return code_from(share, dither, lower(lines.own.at(magnitude), lines.next.at(magnitude)));
  }

 private:
  static KL_PORTABLE constexpr int cells_in(int decade) { return (kSigned ? 1 : 2) << decade; }
  static KL_PORTABLE constexpr double top_of(int decade) {
    double top = 1;
    for (int above = kDecades - 1; above > decade; --above) top /= 10;
    return top;
  }

  static KL_PORTABLE constexpr Line line_of(int decade) {
    constexpr double kNudge = 0x1p-10;  // A block's largest reaches the last code, however its share was rounded.
    const double cells = cells_in(decade);
    return {static_cast<float>(cells / 0.9 / top_of(decade)),
            static_cast<float>(cells - cells_in(0) + 1 - cells / 9 - 0.5 + kNudge)};
  }

  static KL_PORTABLE float lower(float a, float b) {
#ifdef __CUDA_ARCH__
    return fminf(a, b);
#else
    return lesser(a, b);
#endif
  }

  template <int kDecade>
  static KL_PORTABLE float lowest_line(float magnitude) {
    constexpr Line kLine = line_of(kDecade);
    if constexpr (kDecade == 0) {
      return kLine.at(magnitude);
    } else {
      return lower(kLine.at(magnitude), lowest_line<kDecade - 1>(magnitude));
    }
  }

  // The ends are not dithered: a block's largest keeps its value, and what is far below the first cell is not raised.
  static KL_PORTABLE u32 code_from(float share, float dither, float rank_less_half) {
    const bool is_inside = magnitude_bits(share) - bits_of(0x1p-22F) < bits_of(1 - 0x1p-20F) - bits_of(0x1p-22F);
    const int rank = nearest_integer(rounded_sum(rank_less_half, is_inside ? dither : 0.0F));
    if (kSigned) return share < 0 ? greater(kZero - rank, 0) : kZero + rank;
    return share > 0 ? greater(rank, 1) : 0;
  }
};

using FirstMap = MomentMap<true>;
using SecondMap = MomentMap<false>;

// A step often changes a moment by less than half a cell. Rounded to nearest, it would stay in that cell for good: a
// value would drift on after its gradient has stopped. So the rounding is dithered, by a sequence that spreads evenly
// over the steps and over a block. The first steps round to nearest, which is closer until its bias has added up.
class Dither {
 public:
  Dither() = default;
  KL_PORTABLE explicit Dither(double step) : phase_(0), size_(0) {
    if (!(step >= kFirstStep && step < 0x1p63)) return;
    phase_ = static_cast<u32>(static_cast<u64>(step)) * kStepStride;
    size_ = 0x1p-32F;
  }

  // The dither for a value's position in its block, from -1/2 to 1/2.
  [[nodiscard]] KL_PORTABLE float at(int place) const {
    return rounded_product(static_cast<float>(static_cast<int>(phase_ + place * kPlaceStride)), size_);
  }

 private:
  static constexpr double kFirstStep = 8;
  // 2^32 over the golden ratio and over the plastic number, whose multiples are low-discrepancy sequences.
  static constexpr u32 kStepStride = 0x9E3779B9U;
  static constexpr u32 kPlaceStride = 0xC13FA9A9U;
  u32 phase_;
  float size_;
};

// Beyond this a moment counts as not finite, so that the reciprocal of every scale is a normal number.
constexpr float kLargestMoment = 0x1p125F;

// The scale of a block with this largest magnitude, and the factor that turns its values into shares of it.
struct MomentScale {
  float scale;
  float factor;

  KL_PORTABLE explicit MomentScale(u32 largest_bits)
      : scale(scale_of_block(largest_bits)), factor(scale > 0 ? rounded_reciprocal(scale) : 0) {}
};

}  // namespace kernlet::optimize
