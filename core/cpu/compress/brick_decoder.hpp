// Decodes a brick's halfwords to its integers.
#pragma once

#include "core/cpu/compress/wavefront.hpp"

namespace kernlet::cpu {

template <class V>
class BrickReader {
 public:
  [[gnu::flatten]] static bool decode(BrickWork& work, bool& has_rests) {
    WavefrontMemory<V> memory(work);
    return BrickReader(work, memory).run(has_rests);
  }

 private:
  using L = BrickLanes<V>;
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Guess = typename compressed::LanePredictor<L>::Guess;
  using Residual = compressed::Residual<L>;
  using Rans = compressed::Rans<L>;
  static constexpr int kVectors = Wavefront<V>::kVectors;

  BrickReader(BrickWork& work, WavefrontMemory<V>& memory)
      : work_(work),
        memory_(memory),
        wavefront_(work, memory),
        tables_(*work.tables),
        front_(work.front),
        back_(work.back) {}

  bool run(bool& has_rests) {
    using compressed::kBlockSteps;
    for_each_vector<kVectors>([&](int i) {
      states_[i] = wavefront_.lengths(i) > 0 ? Words{} : L::words(compressed::kSlots);
      buffers_[i] = held_[i] = Words{};
    });
#pragma GCC unroll 1
    for (int round = 0; round < 2; ++round) for_each_vector<kVectors, true>([&](int i) { refill(states_[i]); });

    for (int block = 0, steps = work_.brick.steps(); block < steps; block += kBlockSteps) {
      int step = block;
      if constexpr (Wavefront<V>::kHasSteadySteps) {
        if (wavefront_.may_be_steady(block)) [[likely]] {
          while (step < block + kBlockSteps && front_ <= back_ && decode_steadily(step)) ++step;
        }
      }
      Ints others{};
      for (; step < block + kBlockSteps && front_ <= back_; ++step) others |= decode_step(step);
      if (front_ > back_) return false;
      L::transpose(memory_.integers_at(block), compressed::kBrickLanes, &work_.integers[0][block], BrickWork::kPitch);
      work_.front = front_;
      work_.back = back_;
      if (work_.head.low_halves == 0 && L::mask_of(others) == 0) continue;
      has_rests = true;
      if (!work_.read_rests(block)) return false;
      front_ = work_.front;
    }
    u32 unfinished = 0;
    for_each_vector<kVectors>([&](int i) { unfinished |= L::mask_of(states_[i] != compressed::kSlots); });
    return unfinished == 0;
  }

  void refill(Words& state) {
    const Ints is_low = state < compressed::kSlots;
    const u32 mask = L::mask_below(state, L::words(compressed::kSlots));
    back_ -= std::popcount(mask);
    state = is_low ? state << 16 | L::expand(back_, mask) : state;
  }

  // Up to 16 bits for each lane.
  Words read_bits(int vector, Words width) {
    const Ints lacks = held_[vector] < width;
    const u32 mask = L::mask_below(held_[vector], width);
    const Words buffer = buffers_[vector] | (lacks ? L::expand(front_, mask) << held_[vector] : Words{});
    front_ += std::popcount(mask);
    buffers_[vector] = buffer >> width;
    held_[vector] += (lacks ? L::words(16) : Words{}) - width;
    return buffer & ((L::words(1) << width) - 1);
  }

  [[nodiscard]] Words span_at(int vector, const Guess& guess) const {
    return L::look_up(tables_.of_cells, guess.context * compressed::kCells + Rans::cell_of(states_[vector]));
  }

  // The lanes whose symbols are not their folded errors.
  static u32 may_have_bits(Words symbol, const Guess& guess) {
    return L::mask_below(symbol, guess.is_shifted ? Words{} : L::words(compressed::kLastPlain + 1)) ^
           ((1U << L::kCount) - 1);
  }

  // Does nothing, and returns false, if the step has an exception or a wide residual.
  bool decode_steadily(int step) {
    Guess guesses[kVectors];
    Words spans[kVectors];
    Words folded[kVectors];
    u32 with_bits = 0;
    for_each_vector<kVectors>([&](int i) { guesses[i] = wavefront_.template guess<true>(i, step); });
    for_each_vector<kVectors>([&](int i) {
      spans[i] = span_at(i, guesses[i]);
      folded[i] = Rans::symbol_of(spans[i]);
      with_bits |= may_have_bits(folded[i], guesses[i]);
    });
    if (with_bits != 0) {
      Words widths[kVectors];
      Words widest{};
      for_each_vector<kVectors>([&](int i) {
        widths[i] = wavefront_.lengths(i) > 0 ? Residual::width_below_whole(folded[i], guesses[i]) : Words{};
        widest = L::greater(widest, widths[i]);
      });
      if (L::mask_below(L::words(16), widest) != 0) [[unlikely]]
        return false;
      for_each_vector<kVectors>(
          [&](int i) { folded[i] = Residual::least_below_whole(folded[i], guesses[i]) + read_bits(i, widths[i]); });
    }
    for_each_vector<kVectors, true>([&](int i) {
      const Words integers = Residual::unfold(folded[i], guesses[i]);
      store_vector(memory_.integers_at(step, i), integers);
      wavefront_.template learn<true>(i, integers);
      states_[i] = wavefront_.lengths(i) > 0 ? Rans::take(states_[i], spans[i]) : states_[i];
      refill(states_[i]);
    });
    return true;
  }

  // Returns which of a vector's places held kOther in any vector.
  Ints decode_step(int step) {
    Guess guesses[kVectors];
    Words spans[kVectors];
    Words folded[kVectors];
    u32 with_bits = 0;
    for_each_vector<kVectors>([&](int i) { guesses[i] = wavefront_.template guess<false>(i, step); });
    for_each_vector<kVectors>([&](int i) {
      const Words found = span_at(i, guesses[i]);
      spans[i] = wavefront_.is_active(i, step) ? found : L::words(static_cast<int>(compressed::kIdleSpan));
      folded[i] = Rans::symbol_of(spans[i]);
      with_bits |= may_have_bits(folded[i], guesses[i]) & L::mask_below(folded[i], L::words(compressed::kWhole + 1));
    });
    if (with_bits != 0) {
      Residual residuals[kVectors];
      Words widest{};
      for_each_vector<kVectors>([&](int i) {
        residuals[i] = Residual::with_symbol(folded[i], guesses[i]);
        folded[i] = residuals[i].least(guesses[i]);
        widest = L::greater(widest, residuals[i].width);
      });
      for (u32 done = 0; L::mask_below(Words{} + done, widest) != 0; done += 16)
        for_each_vector<kVectors>([&](int i) { folded[i] += read_bits(i, residuals[i].width_from(done)) << done; });
    }
    Ints others{};
    for_each_vector<kVectors, true>([&](int i) {
      const Words symbol = Rans::symbol_of(spans[i]);
      const Words own =
          symbol > compressed::kWhole ? Residual::exception_of(symbol) : Residual::unfold(folded[i], guesses[i]);
      const Words integers = wavefront_.is_active(i, step) ? own : L::words(compressed::kAbsent);
      others |= L::as_ints(integers) == compressed::kOther;
      store_vector(memory_.integers_at(step, i), integers);
      wavefront_.template learn<false>(i, integers);
      states_[i] = Rans::take(states_[i], spans[i]);
      refill(states_[i]);
    });
    return others;
  }

  BrickWork& work_;
  WavefrontMemory<V>& memory_;
  Wavefront<V> wavefront_;
  const SymbolTables& tables_;
  u16* front_;
  u16* back_;
  Words states_[kVectors];
  Words buffers_[kVectors];  // Each lane's raw bits at hand, and their number.
  Words held_[kVectors];
};

}  // namespace kernlet::cpu
