// The inner loops of the high level. A brick's 32 lanes are those of a few vectors, which take each step together.
#pragma once

#include "core/cpu/compress/brick_lanes.hpp"
#include "core/formats/compressed/brick_model.hpp"

namespace kernlet::cpu {

// The predictors of all lanes, with the integers of the last steps.
template <class V>
class Wavefront {
 public:
  using L = BrickLanes<V>;
  using Words = typename L::Words;
  using Predictor = compressed::LanePredictor<L>;
  static constexpr int kVectors = compressed::kBrickLanes / L::kCount;
  static constexpr int kRingSteps = 2 * compressed::kBlockSteps;

  explicit Wavefront(const BrickWork& work) : width_(work.brick.width), is_solid_(work.is_solid) {
    for (int tap = 0; tap < compressed::BrickHead::kTaps; ++tap) weights_[tap] = L::floats(work.head.weight(tap));
    for (int i = 0; i < kVectors; ++i)
      lanes_[i].start(load_vector<typename L::Ints>(work.first_columns + i * L::kCount));
    std::fill_n(&ring_[0][0], kRingSteps * compressed::kBrickLanes, compressed::kAbsent);
  }

  [[nodiscard]] int* integers_at(int step) { return ring_[step & (kRingSteps - 1)]; }

  // Every vector guesses before any learns.
  [[gnu::always_inline]] typename Predictor::Guess guess(int vector, int step) {
    const auto& own = lanes_[vector].handover();
    const compressed::Handover<L> edge{L::words(compressed::kAbsent), {}, {}, L::floats(own.scale[0])};
    const auto& earlier = vector > 0 ? lanes_[vector - 1].handover() : edge;
    const Words back = is_solid_ ? load_vector<Words>(integers_at(step - width_) + vector * L::kCount) : edge.integer;
    Predictor& lanes = lanes_[vector];
    auto guess = lanes.guess({L::shifted(earlier.integer, own.integer), L::shifted(earlier.sum, own.sum),
                              L::shifted(earlier.slope, own.slope), L::shifted(earlier.scale, own.scale)},
                             back, weights_);
    if (L::mask_of(lanes.is_beside_usual()) != 0) guess.context = lanes.context_beside_usual(guess.context);
    return guess;
  }

  [[gnu::always_inline]] void learn(int vector, Words integers) { lanes_[vector].learn(integers, weights_, width_); }

 private:
  Predictor lanes_[kVectors];
  typename Predictor::Weights weights_;
  alignas(64) int ring_[kRingSteps][compressed::kBrickLanes];
  int width_;
  bool is_solid_;
};

template <class V>
struct BrickKernel {
  using L = BrickLanes<V>;
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Guess = typename compressed::LanePredictor<L>::Guess;
  using Residual = compressed::Residual<L>;
  using Rans = compressed::Rans<L>;
  static constexpr int kVectors = Wavefront<V>::kVectors;
  static constexpr int kLanes = compressed::kBrickLanes;

  // The compiler vectorizes these two where it knows the type and the kind.
  template <class Real>
  static bool to_integers(const compressed::BrickValues<Real>& given, const compressed::Quantizer<Real>& shared,
                          const u8* values, int count, int* __restrict to) {
    using Bits = typename Precision<Real>::Integer;
    const compressed::Quantizer<Real> quantizer = shared;
    const compressed::BrickValues<Real> steps{F32::kDtype, false, given.low_bits, given.usual};
    if (bytes_of_dtype(given.dtype) != 2 && !given.is_exact) {
      for (i64 i = 0; i < count; ++i) to[i] = steps.integer_of(load<Bits>(values + sizeof(Bits) * i), quantizer);
    } else {
      const bool is_narrow = bytes_of_dtype(given.dtype) == 2;
      for (i64 i = 0; i < count; ++i) {
        asm("");  // One more vector loop would not be worth its size.
        to[i] =
            given.integer_of(is_narrow ? load<u16>(values + 2 * i) : load<Bits>(values + sizeof(Bits) * i), quantizer);
      }
    }
    int others = 0;
    for (int i = 0; i < count; ++i) others |= to[i] == compressed::kOther ? 1 : 0;
    return others != 0;
  }

  template <class Real>
  static void to_values(const compressed::BrickValues<Real>& given, Real step, const int* integers, int count,
                        u8* __restrict to) {
    using Bits = typename Precision<Real>::Integer;
    const compressed::BrickValues<Real> steps{F32::kDtype, false, 0, given.usual};
    if (bytes_of_dtype(given.dtype) != 2 && !given.is_exact) {
      for (int i = 0; i < count; ++i) store(to + sizeof(Bits) * i, steps.restore(integers[i], 0, step));
      return;
    }
    for (i64 i = 0; i < count; ++i) {
      asm("");
      const Bits bits = given.restore(integers[i], 0, step);
      bytes_of_dtype(given.dtype) == 2 ? store<u16>(to + 2 * i, bits) : store(to + sizeof(Bits) * i, bits);
    }
  }

  static void add_samples(const compressed::Neighbourhood& around, const compressed::SampleRow& sample, bool is_solid,
                          compressed::NormalEquations& equations) {
    constexpr int kTaps = compressed::BrickHead::kTaps;
    using Floats = typename L::Floats;
    alignas(64) float features[kLanes][16] = {};
    for (int column = 0; column < kLanes; ++column) around.features(sample, is_solid, column, features[column]);
#pragma GCC unroll 1
    for (int first = 0; first < 16; first += L::kCount) {
      Floats sums[kTaps];
      KL_EACH for (int tap = 0; tap < kTaps; ++tap) sums[tap] = load_vector<Floats>(&equations.sums[tap][first]);
#pragma GCC unroll 1
      for (const auto& own : features) {
        KL_EACH for (int tap = 0; tap < kTaps; ++tap) sums[tap] =
            L::fused(L::floats(own[tap]), load_vector<Floats>(own + first), sums[tap]);
      }
      KL_EACH for (int tap = 0; tap < kTaps; ++tap) store_vector(&equations.sums[tap][first], sums[tap]);
    }
  }

  // A lane's raw bits fill halfwords, each of which is reserved at the step where a decoder reads it.
  struct BitWriter {
    Words pending[kVectors] = {};
    Words room[kVectors] = {};
    u16* places[kLanes];
    u16 unused;

    BitWriter() { std::ranges::fill(places, &unused); }

    // Up to 16 bits.
    void write(int vector, Words bits, Words width, u16*& front) {
      const Ints overflows = width > room[vector];
      const Words filled = pending[vector] | bits << (16 - room[vector]);
      for (u32 left = L::mask_of(overflows); left != 0; left &= left - 1) {
        const int lane = std::countr_zero(left);
        *std::exchange(places[vector * L::kCount + lane], front++) = static_cast<u16>(filled[lane]);
      }
      pending[vector] = overflows ? filled >> 16 : filled;
      room[vector] += (overflows ? L::words(16) : Words{}) - width;
    }
  };

  static void spill(Words& state, Ints must, u16*& front) {
    const u32 mask = L::mask_of(must);
    L::compress(state & 0xFFFF, mask, front);
    front += std::popcount(mask);
    state = must ? state >> 16 : state;
  }

  static void refill(Words& state, u16*& back) {
    const Ints is_low = state < compressed::kSlots;
    const u32 mask = L::mask_of(is_low);
    back -= std::popcount(mask);
    state = is_low ? state << 16 | L::expand(back, mask) : state;
  }

  // The symbols wait until all are known, since rANS writes them in reverse.
  [[gnu::flatten]] static bool encode(BrickWork& work, bool has_rests) {
    Wavefront<V> wavefront(work);
    BitWriter writer;
    const int steps = work.brick.steps();
    u16* front = work.front;
    for (int step = 0; step < steps; ++step) {
      if (step % compressed::kBlockSteps == 0)
        L::transpose(&work.integers[0][step], BrickWork::kPitch, wavefront.integers_at(step), kLanes);
      Residual residuals[kVectors];
      Words widest{};
      for (int i = kVectors - 1; i >= 0; --i) {
        const Guess guess = wavefront.guess(i, step);
        const auto integers = load_vector<Words>(wavefront.integers_at(step) + i * L::kCount);
        residuals[i] = Residual::of(integers, guess);
        widest = L::greater(widest, residuals[i].width);
        const Words symbols = guess.context * compressed::kSymbols + residuals[i].symbol;
        V::store_shorts(&work.symbols[step][i * L::kCount], L::as_ints(integers) == compressed::kAbsent
                                                                ? L::words(compressed::kContexts * compressed::kSymbols)
                                                                : symbols);
        wavefront.learn(i, integers);
      }
      for (u32 done = 0; L::mask_of(widest > done) != 0; done += 16) {
        for (int i = 0; i < kVectors; ++i)
          writer.write(i, residuals[i].bits >> done & 0xFFFF, residuals[i].width_from(done), front);
      }
      if (has_rests && (step + 1) % compressed::kBlockSteps == 0) {
        work.front = front;
        if (!work.write_rests(step + 1 - compressed::kBlockSteps)) return false;
        front = work.front;
      }
      if (front > work.back) return false;
    }
    for (int lane = 0; lane < kLanes; ++lane)
      *writer.places[lane] = static_cast<u16>(writer.pending[lane / L::kCount][lane % L::kCount]);

    Words states[kVectors];
    for (Words& state : states) state = L::words(compressed::kSlots);
    for (int step = steps - 1; step >= 0; --step) {
      for (int i = 0; i < kVectors; ++i) {
        const Words span = L::look_up(work.tables->of_symbols, V::load_shorts(&work.symbols[step][i * L::kCount]));
        spill(states[i], Rans::must_spill(states[i], span), front);
        states[i] = Rans::put(states[i], span);
      }
      if (front > work.back) return false;
    }
    for (int i = 0; i < 2 * kVectors; ++i) {
      Words& state = states[i % kVectors];
      spill(state, i < kVectors ? state > 0xFFFF : load_vector<Ints>(work.lengths + i % kVectors * L::kCount) > 0,
            front);
    }
    work.front = front;
    return front <= work.back;
  }

  [[gnu::flatten]] static bool decode(BrickWork& work, bool& has_rests) {
    Wavefront<V> wavefront(work);
    u16* front = work.front;
    u16* back = work.back;
    Words states[kVectors];
    Words buffers[kVectors] = {};
    Words held[kVectors] = {};
    Words lengths[kVectors];
    Words positions[kVectors];
    for (int i = 0; i < kVectors; ++i) {
      lengths[i] = load_vector<Words>(work.lengths + i * L::kCount);
      positions[i] = L::as_words(-compressed::kSkew * (L::indices() + i * L::kCount));
      states[i] = lengths[i] > 0 ? Words{} : L::words(compressed::kSlots);
    }
#pragma GCC unroll 1
    for (int i = 2 * kVectors - 1; i >= 0; --i) refill(states[i % kVectors], back);

    Ints others{};
    for (int step = 0, steps = work.brick.steps(); step < steps; ++step) {
      Guess guesses[kVectors];
      Residual residuals[kVectors];
      Words widest{};
      for (int i = kVectors - 1; i >= 0; --i) {
        guesses[i] = wavefront.guess(i, step);
        const Words found =
            L::look_up(work.tables->of_cells, guesses[i].context * compressed::kCells + Rans::cell_of(states[i]));
        const Words span = positions[i] < lengths[i] ? found : L::words(static_cast<int>(compressed::kIdleSpan));
        states[i] = Rans::take(states[i], span);
        refill(states[i], back);
        residuals[i] = Residual::with_symbol(Rans::symbol_of(span), guesses[i]);
        widest = L::greater(widest, residuals[i].width);
      }
      for (u32 done = 0; L::mask_of(widest > done) != 0; done += 16) {
        for (int i = 0; i < kVectors; ++i) {
          const Words width = residuals[i].width_from(done);
          const Ints lacks = held[i] < width;
          const u32 mask = L::mask_of(lacks);
          buffers[i] |= lacks ? L::expand(front, mask) << held[i] : Words{};
          front += std::popcount(mask);
          residuals[i].bits |= (buffers[i] & ((L::words(1) << width) - 1)) << done;
          buffers[i] >>= width;
          held[i] += (lacks ? L::words(16) : Words{}) - width;
        }
      }
      for (int i = 0; i < kVectors; ++i) {
        const Words integers =
            positions[i] < lengths[i] ? residuals[i].integer(guesses[i]) : L::words(compressed::kAbsent);
        positions[i] += 1;
        others |= L::as_ints(integers) == compressed::kOther;
        store_vector(wavefront.integers_at(step) + i * L::kCount, integers);
        wavefront.learn(i, integers);
      }
      if (front > back) return false;
      if ((step + 1) % compressed::kBlockSteps != 0) continue;
      const int first = step + 1 - compressed::kBlockSteps;
      L::transpose(wavefront.integers_at(first), kLanes, &work.integers[0][first], BrickWork::kPitch);
      if (work.head.low_halves == 0 && L::mask_of(others) == 0) continue;
      others = Ints{};
      has_rests = true;
      work.front = front;
      work.back = back;
      if (!work.read_rests(first)) return false;
      front = work.front;
    }
    work.front = front;
    work.back = back;
    u32 unfinished = 0;
    for (const Words& state : states) unfinished |= L::mask_of(state != compressed::kSlots);
    return unfinished == 0;
  }

  static constexpr BrickLoops kLoops = {
      {to_integers<float>, to_values<float>}, {to_integers<double>, to_values<double>}, add_samples, encode, decode};
};

}  // namespace kernlet::cpu
