// The predictors of a brick's 32 lanes, which are those of a few vectors that take each step together.
#pragma once

#include "core/cpu/compress/brick_lanes.hpp"
#include "core/formats/compressed/brick_model.hpp"

namespace kernlet::cpu {

// Calls `visit(i)` for each vector, from the last down if kIsDown. Two are unrolled, so that they can stay in
// registers.
template <int kVectors, bool kIsDown = false, class Visit>
[[gnu::always_inline]] inline void for_each_vector(const Visit& visit) {
  if constexpr (kVectors == 2) {
    visit(kIsDown ? 1 : 0);
    visit(kIsDown ? 0 : 1);
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < kVectors; ++i) visit(kIsDown ? kVectors - 1 - i : i);
  }
}

// What the predictors read: the weights, and the integers of the last steps.
template <class V>
struct WavefrontMemory {
  using L = BrickLanes<V>;
  static constexpr int kRingSteps = 2 * compressed::kBlockSteps;

  explicit WavefrontMemory(const BrickWork& work) {
    for (int tap = 0; tap < compressed::BrickHead::kTaps; ++tap)
      weights[tap] = L::floats(compressed::weight_of(work.head, tap, work.is_solid));
    std::fill_n(&ring[0][0], kRingSteps * compressed::kBrickLanes, compressed::kAbsent);
  }

  [[nodiscard]] int* integers_at(int step, int vector = 0) {
    return ring[step & (kRingSteps - 1)] + vector * L::kCount;
  }

  typename compressed::LanePredictor<L>::Weights weights;
  alignas(64) int ring[kRingSteps][compressed::kBrickLanes];
};

template <class V>
class Wavefront {
 public:
  using L = BrickLanes<V>;
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Predictor = compressed::LanePredictor<L>;
  static constexpr int kVectors = compressed::kBrickLanes / L::kCount;
  static constexpr bool kHasSteadySteps = L::kHasMasks;  // Elsewhere they would not be worth their size.

  Wavefront(const BrickWork& work, WavefrontMemory<V>& memory)
      : memory_(memory), lengths_(work.lengths), width_(work.brick.width), is_solid_(work.is_solid) {
    for_each_vector<kVectors>([&](int i) { lanes_[i].start(load_vector<Words>(work.steps_to_row + i * L::kCount)); });
  }

  [[nodiscard]] Ints lengths(int vector) const { return load_vector<Ints>(lengths_ + vector * L::kCount); }
  [[nodiscard]] Ints is_active(int vector, int step) const {
    return L::as_words(step - compressed::kSkew * lanes(vector)) < L::as_words(lengths(vector));
  }

  // Whether the ring's block from that step on has a number in each lane that has any values.
  [[nodiscard]] bool has_only_numbers(int block) const {
    Ints gaps{};
    for_each_vector<kVectors>([&](int i) {
      Ints lowest{};
#pragma GCC unroll 1
      for (int step = block; step < block + compressed::kBlockSteps; ++step)
        lowest = L::lesser(lowest, load_vector<Ints>(memory_.integers_at(step, i)));
      gaps |= (lengths(i) > 0) & (lowest <= compressed::kAbsent);
    });
    return L::mask_of(gaps) == 0;
  }

  // Whether a block is steady as long as its own values are numbers. Lanes without values take part with any integers,
  // which only others like them read.
  [[nodiscard]] bool may_be_steady(int block) const {
    Ints unsteady{};
    for_each_vector<kVectors>([&](int i) {
      const Ints had_back = is_solid_ ? lanes_[i].had_back() : ~Ints{};
      unsteady |= (lengths(i) > 0) & ~(is_active(i, block + compressed::kBlockSteps - 1) & had_back);
    });
    return L::mask_of(unsteady) == 0 && has_only_numbers(block - compressed::kBlockSteps);
  }

  // A vector guesses before the one above it learns.
  template <bool kIsSteady>
  [[gnu::always_inline]] typename Predictor::Guess guess(int vector, int step) {
    const auto& own = lanes_[vector].handover();
    const compressed::Handover<L> edge{L::words(compressed::kAbsent), {}, {}, L::floats(own.scale[0])};
    const auto earlier = vector > 0 ? lanes_[vector - 1].handover() : edge;
    const compressed::Handover<L> above{L::shifted(earlier.integer, own.integer), L::shifted(earlier.sum, own.sum),
                                        L::shifted(earlier.slope, own.slope), L::shifted(earlier.scale, own.scale)};
    Words back = kIsSteady ? own.integer : edge.integer;
    if (is_solid_) back = load_vector<Words>(memory_.integers_at(step - width_, vector));
    Predictor& predictor = lanes_[vector];
    if constexpr (kIsSteady) return predictor.guess_steadily(above, back, memory_.weights, lanes(vector) > 0);
    auto guess = predictor.guess(above, back, memory_.weights);
    if (L::mask_of(predictor.is_beside_usual()) != 0) guess.context = predictor.context_beside_usual(guess.context);
    return guess;
  }

  template <bool kIsSteady>
  [[gnu::always_inline]] void learn(int vector, Words integers) {
    if constexpr (kIsSteady) return lanes_[vector].learn_steadily(integers, memory_.weights, width_, lanes(vector) > 0);
    lanes_[vector].learn(integers, memory_.weights, width_);
  }

 private:
  static Ints lanes(int vector) { return L::indices() + vector * L::kCount; }

  Predictor lanes_[kVectors];
  WavefrontMemory<V>& memory_;
  const int* lengths_;
  int width_;
  bool is_solid_;
};

}  // namespace kernlet::cpu
