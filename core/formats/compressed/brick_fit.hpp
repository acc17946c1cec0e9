// Finds a brick's weights by least squares on a sample of its rows. Every sum has a fixed order.
#pragma once

#include "core/formats/compressed/brick_values.hpp"

namespace kernlet::compressed {

// A tap is the difference between a neighbour and the value before that, along x, y or z.
enum Tap : u8 {
  kXOfLeft,
  kXOfSecondLeft,
  kYOfLeft,
  kZOfLeft,
  kXOfUpLeft,
  kYOfUpLeft,
  kXOfUp,
  kYOfUp,
  kZOfUp,
  kXOfUpRight,
  kYOfUpRight,
  kXOfBack,  // In the plane before.
  kXOfUpBack
};

// Outside a solid there is no plane before, whatever the head says.
KL_PORTABLE float weight_of(const BrickHead& head, int tap, bool is_solid) {
  const bool reads_plane_before = tap == kZOfLeft || tap == kZOfUp || tap >= kXOfBack;
  return is_solid || !reads_plane_before ? static_cast<float>(head.weights[tap]) / (1 << BrickHead::kWeightBits) : 0;
}

// Up to 32 neighbouring values of one row.
struct SampleRow {
  static constexpr int kCount = 32;

  int plane;
  int row;
  int column;

  static KL_PORTABLE SampleRow of(const Brick& brick, int index) {
    return {lesser(1 + index * (brick.depth - 1) / kCount, brick.depth - 1),
            lesser(2 + index * 13 % kCount * greater(brick.height - 2, 0) / kCount, brick.height - 1),
            index * 5 % kCount * greater(brick.width - kBrickLanes, 0) / (kCount - 1)};
  }
};

// The integers of a sample's row and of those that its taps read. A row that the brick lacks is absent.
struct Neighbourhood {
  enum Row : u8 { kOwn, kUp, kSecondUp, kBack, kUpBack, kRows };

  int integers[kRows][kBrickLanes];

  static KL_PORTABLE int planes_back(int row) { return row >= kBack ? 1 : 0; }
  static KL_PORTABLE int rows_up(int row) { return row >= kBack ? row - kBack : row; }
  static KL_PORTABLE bool has_row(const SampleRow& sample, bool is_solid, int row) {
    return sample.row >= rows_up(row) && (row < kBack || (is_solid && sample.plane > 0));
  }

  // Only the columns between these have all their taps.
  static constexpr int kFirstColumn = 3;
  static constexpr int kLastColumn = kBrickLanes - 2;

  // The taps at such a column, and then the difference that they predict. They are scaled down by their size, so that
  // rough places do not decide the weights alone. Beside an exception or the brick's edge they are zeros, and also
  // unless `is_wanted`.
  KL_PORTABLE void features(const SampleRow& sample, bool is_solid, int x, bool is_wanted, float* to) const {
    int lowest = is_wanted ? 0 : kAbsent;
    const auto between = [&](int row, int right, int earlier_row, int earlier_right) {
      const int kept = has_row(sample, is_solid, earlier_row) ? -1 : 0;
      const int later = integers[row][x + right] & kept;
      const int earlier = integers[earlier_row][x + earlier_right] & kept;
      lowest = lesser(lowest, lesser(later, earlier));
      return static_cast<float>(static_cast<int>(static_cast<u32>(later) - static_cast<u32>(earlier)));
    };
    to[kXOfLeft] = between(kOwn, -1, kOwn, -2);
    to[kXOfSecondLeft] = between(kOwn, -2, kOwn, -3);
    to[kYOfLeft] = between(kOwn, -1, kUp, -1);
    to[kZOfLeft] = between(kOwn, -1, kBack, -1);
    to[kXOfUpLeft] = between(kUp, -1, kUp, -2);
    to[kYOfUpLeft] = between(kUp, -1, kSecondUp, -1);
    to[kXOfUp] = between(kUp, 0, kUp, -1);
    to[kYOfUp] = between(kUp, 0, kSecondUp, 0);
    to[kZOfUp] = between(kUp, 0, kUpBack, 0);
    to[kXOfUpRight] = between(kUp, 1, kUp, 0);
    to[kYOfUpRight] = between(kUp, 1, kSecondUp, 1);
    to[kXOfBack] = between(kBack, 0, kBack, -1);
    to[kXOfUpBack] = between(kUpBack, 0, kUpBack, -1);
    to[BrickHead::kTaps] = between(kOwn, 0, kOwn, -1);
    float size = 32;
    KL_UNROLL
    for (int i = 0; i <= BrickHead::kTaps; ++i) size = rounded_sum(size, magnitude_of(to[i]));
    const float reciprocal = rounded_reciprocal(size);
    const float factor = lowest > kAbsent ? reciprocal : 0;
    KL_UNROLL
    for (int i = 0; i <= BrickHead::kTaps; ++i) to[i] = rounded_product(to[i], factor);
  }
};

// The sums of the products of the features, which Gauss-Jordan elimination turns into the weights. Within a pivot the
// columns may be worked on in any order.
struct NormalEquations {
  static constexpr int kTaps = BrickHead::kTaps;

  float sums[kTaps][16];

  // The ridge keeps the weights of taps that say nothing at zero.
  KL_PORTABLE void add_ridge(int tap) { sums[tap][tap] = fused_multiply_add(sums[tap][tap], 1 + 0x1p-16F, 0x1p-16F); }

  KL_PORTABLE void eliminate(int pivot, int column) {
    const float share = -rounded_quotient(sums[pivot][column], diagonal(pivot));
    for (int row = 0; row < kTaps; ++row) {
      if (row != pivot) sums[row][column] = fused_multiply_add(sums[row][pivot], share, sums[row][column]);
    }
  }

  [[nodiscard]] KL_PORTABLE short weight(int tap) const {
    const float exact = rounded_quotient(sums[tap][kTaps], diagonal(tap));
    return static_cast<short>(
        magnitude_of(exact) < 15 ? nearest_integer(rounded_product(exact, 1 << BrickHead::kWeightBits)) : 0);
  }

 private:
  [[nodiscard]] KL_PORTABLE float diagonal(int tap) const { return greater(0x1p-17F, sums[tap][tap]); }
};

}  // namespace kernlet::compressed
