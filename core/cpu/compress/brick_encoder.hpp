// Encodes a brick's integers to its halfwords. The symbols wait until all are known, since rANS writes them in reverse.
#pragma once

#include "core/cpu/compress/wavefront.hpp"

namespace kernlet::cpu {

template <class V>
class BrickWriter {
 public:
  [[gnu::flatten]] static bool encode(BrickWork& work, bool has_rests) {
    WavefrontMemory<V> memory(work);
    Reserved reserved;
    BrickWriter writer(work, memory, reserved);
    return writer.predict(has_rests) && writer.run_rans();
  }

 private:
  using L = BrickLanes<V>;
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Guess = typename compressed::LanePredictor<L>::Guess;
  using Residual = compressed::Residual<L>;
  using Rans = compressed::Rans<L>;
  static constexpr int kVectors = Wavefront<V>::kVectors;

  // A lane's raw bits fill halfwords, each of which is reserved at the step where a decoder reads it.
  struct Reserved {
    u16* places[compressed::kBrickLanes];
    u16 unused;

    Reserved() { std::ranges::fill(places, &unused); }
  };

  BrickWriter(BrickWork& work, WavefrontMemory<V>& memory, Reserved& reserved)
      : work_(work), memory_(memory), reserved_(reserved), wavefront_(work, memory), front_(work.front) {}

  bool predict(bool has_rests) {
    using compressed::kBlockSteps;
    for_each_vector<kVectors>([&](int i) { pending_[i] = room_[i] = Words{}; });
    for (int block = 0, steps = work_.brick.steps(); block < steps; block += kBlockSteps) {
      L::transpose(&work_.integers[0][block], BrickWork::kPitch, memory_.integers_at(block), compressed::kBrickLanes);
      for (int step = block; step < block + kBlockSteps && front_ <= work_.back; ++step) predict_step(step);
      if (front_ > work_.back) return false;
      if (!has_rests) continue;
      work_.front = front_;
      if (!work_.write_rests(block)) return false;
      front_ = work_.front;
    }
    for_each_vector<kVectors>([&](int i) { flush(i, pending_[i], (1U << L::kCount) - 1, [] { return nullptr; }); });
    return true;
  }

  // Gives those lanes' halfwords their bits, and the lanes their `next` ones.
  template <class Next>
  void flush(int vector, Words bits, u32 lanes, const Next& next) {
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      *std::exchange(reserved_.places[vector * L::kCount + lane], next()) = static_cast<u16>(bits[lane]);
    }
  }

  // Up to 16 bits for each lane.
  void write_bits(int vector, Words bits, Words width) {
    const Ints overflows = width > room_[vector];
    const Words filled = pending_[vector] | bits << (16 - room_[vector]);
    flush(vector, filled, L::mask_of(overflows), [&] { return front_++; });
    pending_[vector] = overflows ? filled >> 16 : filled;
    room_[vector] += (overflows ? L::words(16) : Words{}) - width;
  }

  void predict_step(int step) {
    Residual residuals[kVectors];
    Words widest{};
    for_each_vector<kVectors, true>([&](int i) {
      const Guess guess = wavefront_.template guess<false>(i, step);
      const auto integers = load_vector<Words>(memory_.integers_at(step, i));
      residuals[i] = Residual::of(integers, guess);
      widest = L::greater(widest, residuals[i].width);
      const Words symbols = guess.context * compressed::kSymbols + residuals[i].symbol;
      V::store_shorts(&work_.symbols[step][i * L::kCount],
                      L::as_ints(integers) == compressed::kAbsent ? L::words(compressed::kIdleSymbol) : symbols);
      wavefront_.template learn<false>(i, integers);
    });
    for (u32 done = 0; L::mask_below(Words{} + done, widest) != 0; done += 16) {
      for_each_vector<kVectors>(
          [&](int i) { write_bits(i, residuals[i].bits >> done & 0xFFFF, residuals[i].width_from(done)); });
    }
  }

  void spill(Words& state, Ints must) {
    const u32 mask = L::mask_of(must);
    L::compress(state & 0xFFFF, mask, front_);
    front_ += std::popcount(mask);
    state = must ? state >> 16 : state;
  }

  bool run_rans() {
    Words states[kVectors];
    for_each_vector<kVectors>([&](int i) { states[i] = L::words(compressed::kSlots); });
    for (int step = work_.brick.steps() - 1; step >= 0; --step) {
      for_each_vector<kVectors>([&](int i) {
        const Words span = L::look_up(work_.tables->of_symbols, V::load_shorts(&work_.symbols[step][i * L::kCount]));
        spill(states[i], Rans::must_spill(states[i], span));
        states[i] = Rans::put(states[i], span);
      });
      if (front_ > work_.back) return false;
    }
#pragma GCC unroll 1
    for (int round = 0; round < 2; ++round) {
      for_each_vector<kVectors>(
          [&](int i) { spill(states[i], round == 0 ? states[i] > 0xFFFF : wavefront_.lengths(i) > 0); });
    }
    work_.front = front_;
    return front_ <= work_.back;
  }

  BrickWork& work_;
  WavefrontMemory<V>& memory_;
  Reserved& reserved_;
  Wavefront<V> wavefront_;
  u16* front_;
  Words pending_[kVectors];  // Each lane's raw bits that wait for their halfword, and the bits that it has free.
  Words room_[kVectors];
};

}  // namespace kernlet::cpu
