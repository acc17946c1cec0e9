// Predicts a brick's integers and codes what is left. Everything here is a template over lanes: on a GPU a thread's
// scalars, and on a CPU vectors. `L` has the types Ints, Words and Floats, and the operations that operators lack.
#pragma once

#include "core/formats/compressed/brick_fit.hpp"
#include "core/formats/compressed/frequencies.hpp"

namespace kernlet::compressed {

// What a lane hands to the one below it after each step.
template <class L>
struct Handover {
  typename L::Words integer;  // For that lane, the value up and to the right.
  typename L::Floats sum;     // The taps of this row, weighted.
  typename L::Floats slope;   // The last difference along y.
  typename L::Floats scale;
};

// A step is *steady* if every neighbour that the brick's shape gives a lane is a number, and so is its own value. The
// steady forms of `guess` and `learn` then give the same bits without most tests. They need `has_up`, which is false in
// the first lane. Outside a solid, they need weights of zero for the plane before, and `back` must be the left integer.
template <class L>
class LanePredictor {
 public:
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Floats = typename L::Floats;
  using Mask = decltype(Ints{} == Ints{});
  using Weights = Floats[BrickHead::kTaps];

  struct Guess {
    Words integer;
    Words flip;  // All ones if the next best guess is above, so that its residual is always -1.
    Words shift;
    Words context;
    Mask is_shifted;
  };

  KL_PORTABLE void start(const Words& steps_to_row) {
    out_ = {L::words(kAbsent), Floats{}, Floats{}, L::floats(1)};
    up_ = earlier_back_ = out_.integer;
    last_ = Words{};
    own_sum_ = later_sum_ = second_sum_ = x_step_ = Floats{};
    steps_to_row_ = steps_to_row;
  }

  [[nodiscard]] KL_PORTABLE const Handover<L>& handover() const { return out_; }

  // `above` is from the step before, and for the first lane absent and zeros but for its own scale. A guess may be
  // repeated, since only `learn` moves on.
  KL_PORTABLE Guess guess(const Handover<L>& above, const Words& back, const Weights& weights) {
    left_ = steps_to_row_ == 0 ? L::words(kAbsent) : out_.integer;
    back_step_ = between(back, earlier_back_);
    const auto has_left = is_number(left_);
    Words base = is_number(back) ? back : last_;
    base = is_number(up_) ? up_ : base;
    base = has_left ? left_ : base;
    return guess_from(base, has_left, (up_ == left_) | (L::as_ints(up_) <= kAbsent), above, back, weights);
  }

  KL_PORTABLE Guess guess_steadily(const Handover<L>& above, const Words& back, const Weights& weights, Mask has_up) {
    left_ = out_.integer;
    back_step_ = difference(back, earlier_back_);
    const auto has_left = steps_to_row_ != 0;
    const Words base = has_left ? left_ : (has_up ? up_ : back);
    return guess_from(base, has_left, (up_ == left_) | !has_up, above, back, weights);
  }

  // Whether the next steps' first difference in the plane before has a number at its earlier end.
  [[nodiscard]] KL_PORTABLE auto had_back() const { return is_number(earlier_back_); }

  // The usual exception is likely beside others, which then decide the context's kind.
  [[nodiscard]] KL_PORTABLE auto is_beside_usual() const {
    return L::lesser(L::lesser(L::as_ints(left_), L::as_ints(up_)),
                     L::lesser(L::as_ints(up_right_), L::as_ints(back_))) == kUsual;
  }
  [[nodiscard]] KL_PORTABLE Words context_beside_usual(const Words& context) const {
    const Words both = (votes(left_) + votes(up_) + votes(up_right_) + votes(back_)) & 0xFF;
    const Words numbers = both & 15;
    const Words kind =
        numbers == 0 ? L::words(kAmongUsual) : (both >> 4 >= numbers ? L::words(kMostlyUsual) : L::words(kSomeUsual));
    return both > 15 ? (context & ~u32{kKinds - 1}) + kind : context;
  }

  KL_PORTABLE void learn(const Words& integer, const Weights& weights, int width) {
    last_ = is_number(integer) ? integer : last_;
    learn_from(integer, are_numbers(integer, left_), between(integer, left_), between(integer, up_),
               between(integer, back_), weights, width);
  }

  KL_PORTABLE void learn_steadily(const Words& integer, const Weights& weights, int width, Mask has_up) {
    const auto has_left = steps_to_row_ != 0;
    last_ = integer;
    learn_from(integer, has_left, has_left ? difference(integer, left_) : Floats{},
               has_up ? difference(integer, up_) : Floats{}, difference(integer, back_), weights, width);
  }

 private:
  KL_PORTABLE Guess guess_from(const Words& base, Mask has_left, Mask is_level_with_up, const Handover<L>& above,
                               const Words& back, const Weights& weights) {
    back_ = back;
    up_right_ = above.integer;
    scale_ = L::product(out_.scale + above.scale, L::floats(0.5F));

    // After an edge or an exception, a row starts again from above, and trusts that less.
    const Floats sum = L::fused(weights[kXOfBack], back_step_, own_sum_ + above.sum);
    change_ = L::clamp(has_left ? sum : L::product(above.slope, L::floats(0.75F)), 0x1p30F);
    const Floats scale = has_left ? scale_ : L::fused(L::magnitude(above.slope), L::floats(0.25F), scale_);
    const Floats rounded = (change_ + 0x1.8p23F) - 0x1.8p23F;
    const Floats fraction = change_ - rounded;

    const Ints octave = L::as_ints(L::bits(scale) >> 23) - 123;
    const Ints size = L::greater(L::lesser(octave, Ints{} + (kScales - 1)), Ints{});
    const auto is_flat = has_left & (change_ == 0) & (x_step_ == 0) & is_level_with_up;
    const Floats distance = L::magnitude_up_to(fraction, (kFlat - 1) / 8.0F);
    const Mask is_shifted = (octave >= kScales) & !is_flat;
    return {base + L::as_words(L::truncated(rounded)), fraction < 0 ? Words{} : ~Words{},
            L::as_words(is_shifted ? octave - (kScales - 1) : Ints{}),
            L::as_words(size * kKinds + L::whole_eighths(is_flat ? L::floats(kFlat / 8.0F) : distance)), is_shifted};
  }

  // x, y and z are the value's differences along the axes.
  KL_PORTABLE void learn_from(const Words& integer, Mask has_left, const Floats& x, const Floats& y, const Floats& z,
                              const Weights& weights, int width) {
    const Floats error = L::fused(L::magnitude(x - change_), L::floats(0.40625F), L::floats(0x1p-7F));

    // Each sum gathers the taps of a later value, so that no difference is kept for long.
    own_sum_ = L::product(weights[kXOfSecondLeft], has_left ? x_step_ : Floats{});
    own_sum_ = L::fused(weights[kZOfLeft], z, L::fused(weights[kYOfLeft], y, L::fused(weights[kXOfLeft], x, own_sum_)));
    out_.sum = L::fused(weights[kXOfUpRight], x, later_sum_);
    out_.sum = has_left ? L::fused(weights[kYOfUpRight], y, out_.sum) : out_.sum;
    later_sum_ = L::fused(weights[kYOfUp], y, L::fused(weights[kXOfUp], x, second_sum_));
    later_sum_ = L::fused(weights[kXOfUpBack], back_step_, L::fused(weights[kZOfUp], z, later_sum_));
    second_sum_ = L::fused(weights[kYOfUpLeft], y, L::product(weights[kXOfUpLeft], x));

    out_.integer = integer;
    out_.slope = y;
    out_.scale = has_left ? L::fused(scale_, L::floats(0.59375F), error) : scale_;
    x_step_ = x;
    up_ = up_right_;
    earlier_back_ = back_;
    steps_to_row_ = L::lesser(steps_to_row_ - 1, L::words(width - 1));
  }

  static KL_PORTABLE auto is_number(const Words& integer) { return L::as_ints(integer) > kAbsent; }

  // In the low byte, numbers count in the low four bits, and usual exceptions above them.
  static KL_PORTABLE Words votes(const Words& integer) {
    return L::words(0x01000010) >> 8 * L::lesser(integer - static_cast<u32>(kUsual), L::words(3));
  }

  static KL_PORTABLE auto are_numbers(const Words& a, const Words& b) {
    return L::lesser(L::as_ints(a), L::as_ints(b)) > kAbsent;
  }
  static KL_PORTABLE Floats difference(const Words& later, const Words& earlier) {
    return L::converted(L::as_ints(later - earlier));
  }
  static KL_PORTABLE Floats between(const Words& later, const Words& earlier) {
    return L::converted(L::as_ints(are_numbers(later, earlier) ? later - earlier : Words{}));
  }

  // These last from step to step.
  Handover<L> out_;
  Words up_;
  Words earlier_back_;
  Words last_;  // The lane's last number.
  Floats own_sum_;
  Floats later_sum_;
  Floats second_sum_;
  Floats x_step_;
  Words steps_to_row_;  // 0 in a row's first column.
  // These last from `guess` to `learn`.
  Words left_;
  Words up_right_;
  Words back_;
  Floats back_step_;
  Floats change_;
  Floats scale_;
};

// A residual as a symbol, and `width` more bits that are stored as they are.
template <class L>
struct Residual {
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Guess = typename LanePredictor<L>::Guess;

  Words symbol;
  Words width;
  Words bits;

  // The error with its sign in the lowest bit, and the reverse. With no shift, a plain symbol is just that.
  static KL_PORTABLE Words fold(const Words& integer, const Guess& guess) {
    const Words error = ((integer - guess.integer) ^ guess.flip) - guess.flip;
    return error << 1 ^ L::as_words(L::as_ints(error) >> 31);
  }
  static KL_PORTABLE Words unfold(const Words& folded, const Guess& guess) {
    return guess.integer + ((folded >> 1 ^ (0 - (folded & 1)) ^ guess.flip) - guess.flip);
  }

  static KL_PORTABLE Words symbol_of(const Words& folded, const Guess& guess) {
    const Ints top = L::as_ints(L::lesser(folded >> guess.shift, L::words(kOctaveBase + (1 << (kWhole - kLastPlain)))));
    const Words octave = (L::bits(L::converted(top - kOctaveBase)) >> 23) - 127;
    return top <= kLastPlain ? L::as_words(top) : octave + kLastPlain;
  }

  static KL_PORTABLE Residual of(const Words& integer, const Guess& guess) {
    const Words folded = fold(integer, guess);
    const Words symbol = symbol_of(folded, guess);
    Residual residual = with_symbol(L::as_ints(integer) > kAbsent ? symbol : kUsualSymbol - (integer & 1), guess);
    residual.bits = L::as_ints(integer) > kAbsent ? folded - residual.least(guess) : Words{};
    return residual;
  }

  // Its bits are still to be read.
  static KL_PORTABLE Residual with_symbol(const Words& symbol, const Guess& guess) {
    const Words width = L::lesser(width_below_whole(symbol, guess), L::words(32));
    return {symbol, symbol < kWhole ? width : (symbol == kWhole ? L::words(32) : Words{}), Words{}};
  }

  // For a symbol below kWhole: the width before it is cut to 32, and the least folded error. kWhole and the exceptions
  // give a width above 16.
  static KL_PORTABLE Words width_below_whole(const Words& symbol, const Guess& guess) {
    return octave_of(symbol) + guess.shift;
  }
  static KL_PORTABLE Words least_below_whole(const Words& symbol, const Guess& guess) {
    return (symbol <= kLastPlain ? symbol : kOctaveBase + (L::words(1) << octave_of(symbol))) << guess.shift;
  }

  // The bits move in rounds of 16.
  [[nodiscard]] KL_PORTABLE Words width_from(u32 done) const {
    return L::lesser(L::greater(width, Words{} + done) - done, L::words(16));
  }

  static KL_PORTABLE Words exception_of(const Words& symbol) {
    return static_cast<u32>(kUsual) + kUsualSymbol - symbol;
  }

  [[nodiscard]] KL_PORTABLE Words least(const Guess& guess) const {
    return symbol < kWhole ? least_below_whole(symbol, guess) : Words{};
  }

 private:
  static KL_PORTABLE Words octave_of(const Words& symbol) {
    return L::as_words(L::greater(L::as_ints(symbol) - kLastPlain, Ints{}));
  }
};

// rANS with states from 2^12 to below 2^28, which move a halfword at a time. A span is from frequencies.hpp.
template <class L>
struct Rans {
  using Words = typename L::Words;

  static KL_PORTABLE Words cell_of(const Words& state) {
    const auto slot = L::as_ints(state & (kSlots - 1));
    return L::as_words(L::greater(slot >> 5, slot - (kCoarseSlots - kCoarseSlots / 32)));
  }
  static KL_PORTABLE Words symbol_of(const Words& span) { return span >> 27; }
  static KL_PORTABLE Words frequency_of(const Words& span) { return span >> 12 & (2 * kSlots - 1); }

  static KL_PORTABLE Words take(const Words& state, const Words& span) {
    return frequency_of(span) * (state >> 12) + (state & (kSlots - 1)) - (span & (kSlots - 1));
  }

  static KL_PORTABLE auto must_spill(const Words& state, const Words& span) {
    return state >> 16 >= frequency_of(span);
  }

  // The quotient has 16 bits, so its estimate is right or 1 too small.
  static KL_PORTABLE Words put(const Words& state, const Words& span) {
    const Words frequency = frequency_of(span);
    const auto estimate = L::quotient(L::converted(L::as_ints(state)), L::converted(L::as_ints(frequency)));
    Words quotient = L::as_words(L::truncated(L::product(estimate, L::floats(1 - 0x1p-20F))));
    quotient = state - quotient * frequency >= frequency ? quotient + 1 : quotient;
    return state + quotient * (kSlots - frequency) + (span & (kSlots - 1));
  }
};

}  // namespace kernlet::compressed
