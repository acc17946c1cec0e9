// The search's inner loops, over a vector layer of the CPU's or over OneLane. No sum crosses lanes, so their number
// does not change a result.
#pragma once

#include "core/formats/search/lines.hpp"

// A compiler would unroll the loops over an array of lines, at four times the size and no more speed.
#ifdef __CUDACC__
#define KL_LINE_BY_LINE KL_NO_UNROLL
#else
#define KL_LINE_BY_LINE _Pragma("GCC unroll 1")
#endif

namespace kernlet::search {

template <class V>
class Lanes {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

 public:
  // Rounds the values on each line, and adds to its sums.
  static KL_PORTABLE void add_sums(const Codebook& book, const float* values, const float* weights, int count,
                                   Lines& lines) {
    const Rounding rounding(book);
    Floats weight = {};
    KL_NO_UNROLL
    for (int first = 0; first < kLines; first += V::kLanes) {
      const Floats inverse = 1.0F / load(lines.scales + first);
      const Floats zero = load(lines.zeros + first);
      Floats errors = load(lines.errors + first);
      Floats misses = load(lines.misses + first);
      Floats steps = load(lines.steps + first);
      Floats products = load(lines.products + first);
      Floats squares = load(lines.squares + first);
      weight = splat(lines.weight);
      for (int i = 0; i < count; ++i) {
        const Floats own_weight = splat(weights[i]);
        const Floats exact = times(splat(values[i]), inverse);
        const Floats step = rounding.level_at(exact + zero) - zero;
        const Floats miss = exact - step;
        const Floats weighted_miss = times(own_weight, miss);
        const Floats weighted_step = times(own_weight, step);
        errors += times(weighted_miss, miss);
        misses += weighted_miss;
        steps += weighted_step;
        products += times(weighted_miss, step);
        squares += times(weighted_step, step);
        weight += own_weight;
      }
      store(lines.errors + first, errors);
      store(lines.misses + first, misses);
      store(lines.steps + first, steps);
      store(lines.products + first, products);
      store(lines.squares + first, squares);
    }
    lines.weight = first_of(weight);
  }

  // Moves each line to the least squares of the levels that it gave, and gives its error there.
  static KL_PORTABLE void solve(Freedom freedom, Lines& lines) {
    const Floats none = {};
    const Floats weight = splat(lines.weight);
    KL_NO_UNROLL
    for (int first = 0; first < kLines; first += V::kLanes) {
      const Floats scale = load(lines.scales + first);
      Floats error = load(lines.errors + first);
      if (freedom != Freedom::kNone) {
        const Floats zero = load(lines.zeros + first);
        const Floats misses = load(lines.misses + first);
        const Floats steps = load(lines.steps + first);
        const Floats products = load(lines.products + first);
        const Floats squares = load(lines.squares + first);
        // A step is to become step * (1 + growth) + shift.
        Floats growth = squares > none ? bounded(products / squares) : none;
        Floats shift = none;
        if (freedom != Freedom::kScale) {
          const Floats spread = times(weight, squares) - times(steps, steps);
          const Floats joint = bounded((times(weight, products) - times(steps, misses)) / spread);
          growth = spread > times(times(weight, squares), splat(0x1p-16F)) ? joint : none;
          shift = (misses - times(growth, steps)) / weight;
          const Floats most = times(zero, 1.0F + growth);
          if (freedom == Freedom::kPositiveZero) shift = shift < most ? shift : most;
          store(lines.zeros + first, zero - shift / (1.0F + growth));
        }
        error += times(growth, times(growth, squares) - (products + products)) +
                 times(shift, times(shift, weight) + times(growth + growth, steps) - (misses + misses));
        store(lines.scales + first, times(scale, 1.0F + growth));
      }
      store(lines.errors + first, times(times(error, scale), scale));
    }
  }

  // Gives each value of a run its nearest integer level, or that level's rank in a table.
  static KL_PORTABLE void round_run(const Codebook& book, Line line, const float* values, int* ranks) {
    const Rounding rounding(book);
    const Floats inverse = splat(1.0F / line.scale);
    KL_NO_UNROLL
    for (int first = 0; first < kRunLength; first += V::kLanes)
      store(ranks + first, rounding.rank_at(times(load(values + first), inverse) + line.zero));
  }

  // For each of `count` positive scales, finds the point of the grid that is nearest to four magnitudes.
  static KL_PORTABLE void find_points(const Codebook& book, const float* magnitudes, const float* weights,
                                      const float* scales, int count, int* points) {
    constexpr int kIndexMask = 511;  // A key is the error over the scale, with the point's index in its lowest bits.
    float twice[kPointLength];
    float rest = 0;
    KL_UNROLL
    for (int i = 0; i < kPointLength; ++i) {
      twice[i] = rounded_product(2 * weights[i], magnitudes[i]);
      rest += rounded_product(rounded_product(weights[i], magnitudes[i]), magnitudes[i]);
    }
    Ints least[kLines];
    float rests[kLines];
    KL_LINE_BY_LINE
    for (int line = 0; line < count; ++line) {
      least[line] = Ints{} + 0x7FFFFFFF;
      rests[line] = rest / scales[line];
    }
    int lanes[V::kLanes];
    for (int lane = 0; lane < V::kLanes; ++lane) lanes[lane] = lane;
    KL_NO_UNROLL
    for (int first = 0; first < book.grid_points; first += V::kLanes) {
      const auto packed = load<Ints>(points_of(book) + first);
      Floats squares = {};
      Floats products = {};
      KL_UNROLL
      for (int i = 0; i < kPointLength; ++i) {
        const Floats level = floats_of((packed >> 8 * i & 127) | kIntegerBits) - kIntegerShift;
        squares += times(times(level, level), splat(weights[i]));
        products += times(level, splat(twice[i]));
      }
      const Ints index = load<Ints>(lanes) + first;
      KL_LINE_BY_LINE
      for (int line = 0; line < count; ++line) {
        const Ints key = (ints_of(times(squares, splat(scales[line])) + rests[line] - products) & ~kIndexMask) | index;
        least[line] = key < least[line] ? key : least[line];
      }
    }
    KL_LINE_BY_LINE
    for (int line = 0; line < count; ++line) {
      store(lanes, least[line]);
      int key = lanes[0];
      for (const int each : lanes) key = lesser(key, each);
      points[line] = key & kIndexMask;
    }
  }

  class Rounding {
   public:
    KL_PORTABLE explicit Rounding(const Codebook& book)
        : levels_(V::table_of(book.levels)),
          thresholds_(V::table_of(book.thresholds)),
          lowest_(splat(book.lowest)),
          highest_(splat(book.highest)),
          has_table_(book.has_table) {}

    [[nodiscard]] KL_PORTABLE Ints rank_at(Floats place) const {
      if (!has_table_) return ints_of(shifted(place)) - kIntegerBits;
      Ints rank = {};
      KL_UNROLL
      for (int step = 8; step > 0; step /= 2)
        rank = place > V::look_up(thresholds_, rank + (step - 1)) ? rank + step : rank;
      return rank;
    }
    [[nodiscard]] KL_PORTABLE Floats level_at(Floats place) const {
      return has_table_ ? V::look_up(levels_, rank_at(place)) : shifted(place) - kIntegerShift;
    }

   private:
    [[nodiscard]] KL_PORTABLE Floats shifted(Floats place) const {
      place = place > lowest_ ? place : lowest_;
      return (place < highest_ ? place : highest_) + kIntegerShift;
    }

    typename V::Table levels_;
    typename V::Table thresholds_;
    Floats lowest_;
    Floats highest_;
    bool has_table_;
  };

 private:
  // As in nearest_integer, a sum with this has an integer in its low bits.
  static constexpr float kIntegerShift = 0x1.8p23F;
  static constexpr int kIntegerBits = 0x4B400000;

  static KL_PORTABLE Floats splat(float value) { return value - Floats{}; }
  static KL_PORTABLE Floats bounded(Floats growth) {
    growth = growth > splat(-0.5F) ? growth : splat(-0.5F);
    return growth < splat(1) ? growth : splat(1);
  }

  // A vector's own operators are never fused, since host code is built with -ffp-contract=off.
  static constexpr bool kIsScalar = V::kLanes == 1;
  static KL_PORTABLE Floats times(Floats a, Floats b) {
    if constexpr (kIsScalar) return rounded_product(a, b);
    return a * b;
  }
  template <class Vector = Floats, class Element>
  static KL_PORTABLE Vector load(const Element* from) {
    if constexpr (kIsScalar) {
      return static_cast<Vector>(*from);
    } else {
      Vector vector;
      __builtin_memcpy(&vector, from, sizeof(vector));
      return vector;
    }
  }
  template <class Vector, class Element>
  static KL_PORTABLE void store(Element* to, Vector vector) {
    if constexpr (kIsScalar) {
      *to = vector;
    } else {
      __builtin_memcpy(to, &vector, sizeof(vector));
    }
  }
  static KL_PORTABLE float first_of(Floats vector) {
    float lanes[V::kLanes];
    store(lanes, vector);
    return lanes[0];
  }
  static KL_PORTABLE Ints ints_of(Floats vector) {
    if constexpr (kIsScalar) {
      return static_cast<int>(bits_of(vector));
    } else {
      return __builtin_bit_cast(Ints, vector);
    }
  }
  static KL_PORTABLE Floats floats_of(Ints vector) {
    if constexpr (kIsScalar) {
      return float_from_bits(vector);
    } else {
      return __builtin_bit_cast(Floats, vector);
    }
  }
};

}  // namespace kernlet::search
