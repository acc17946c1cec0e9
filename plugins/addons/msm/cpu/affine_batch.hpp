// Sums the points of each bucket in affine coordinates, in rounds of additions that share one inversion.
#pragma once

#include "plugins/addons/msm/kernels/math/points.hpp"

namespace kernlet::msm {

// Finite points, with those of one bucket side by side. Its arrays are the caller's.
template <class Field>
struct AffineBatch {
  struct Pair {
    Field run;      // Of the slope.
    Field earlier;  // The product of the runs before it.
    int first;
    enum : u8 { kChord, kTangent, kOpposite } kind;
  };
  static constexpr u32 kGone = 0;          // No bucket has this magnitude.
  static constexpr int kFewestPairs = 24;  // That pay for an inversion.

  Affine<Field>* points;
  u32* magnitudes;
  Pair* pairs;
  int count = 0;

  // Leaves few points in each bucket.
  void shrink() {
    while (add_neighbours()) {
      int kept = 0;
      for (int i = 0; i < count; ++i) {
        if (magnitudes[i] == kGone) continue;
        points[kept] = points[i];
        magnitudes[kept++] = magnitudes[i];
      }
      count = kept;
    }
  }

 private:
  bool add_neighbours() {
    int pair_count = 0;
    for (int i = 0; i + 1 < count; ++i) {
      if (magnitudes[i] == magnitudes[i + 1]) pairs[pair_count++].first = i++;
    }
    if (pair_count < kFewestPairs) return false;

    Field runs = Field::one();
    for (Pair* pair = pairs; pair != pairs + pair_count; ++pair) {
      const Affine<Field>* two = points + pair->first;
      pair->run = two[1].x - two[0].x;
      pair->kind = Pair::kChord;
      if (pair->run.is_zero()) {
        pair->run = two[0].y + two[1].y;
        pair->kind = pair->run.is_zero() ? Pair::kOpposite : Pair::kTangent;
        if (pair->kind == Pair::kOpposite) continue;
      }
      pair->earlier = runs;
      runs = runs * pair->run;
    }
    Field over_runs = inverse(runs);
    for (const Pair* pair = pairs + pair_count; pair-- != pairs;) {
      Affine<Field>* two = points + pair->first;
      magnitudes[pair->first + 1] = kGone;
      if (pair->kind == Pair::kOpposite) {
        magnitudes[pair->first] = kGone;
        continue;
      }
      const Field rise = pair->kind == Pair::kTangent ? tangent_rise<Field>(two[0].x) : two[1].y - two[0].y;
      const Field slope = rise * (over_runs * pair->earlier);
      over_runs = over_runs * pair->run;
      const Field x = square(slope) - two[0].x - two[1].x;
      two[0] = {x, slope * (two[0].x - x) - two[0].y};
    }
    return true;
  }
};

}  // namespace kernlet::msm
