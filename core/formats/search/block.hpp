// Searches for a block's scales, with the least squared error under its columns' importance.
//
// Each sub-block tries 16 lines at once, and refines each by least squares. The best lines set a super-block's d and
// dmin. Each sub-block then takes the best of the nearby scales that its format can store.
#pragma once

#include "core/formats/nvfp4.hpp"
#include "core/formats/search/candidates.hpp"
#include "core/formats/search/jobs.hpp"
#include "core/formats/search/octets.hpp"

namespace kernlet::search {

// `Backend` has the Loops, `report(fault, index)`, and kHeld: the values that it keeps from one pass to the next.
template <class Backend>
class BlockSearch {
 public:
  KL_PORTABLE BlockSearch(const Backend& backend, const BlocksJob& job, i64 index, Lines& scratch)
      : backend_(backend),
        job_(job),
        s_(job.scheme),
        block_(StoredBlock::numbered(job.scheme, job.q, index)),
        lines_(scratch) {}

  KL_PORTABLE void run() {
    block_.clear();
    Scale whole{.d = 1};
    if (s_.scales == Scales::kE4m3) {
      whole.d = Nvfp4::global_scale(*job_.largest);
      if (block_.first == 0) *job_.q.part<float>(kScaleScales) = whole.d;
    }
    if (!survey() || !(whole.d > 0)) {
      block_.put_scale(0, {.d = float_from_bits(kNanBits), .multiple = s_.scales == Scales::kE8m0 ? 255 : 0});
      return;
    }
    const int length = s_.sub_block != 0 ? s_.sub_block : block_.length;
    const int count = block_.length / length;
    Line fitted[kMostSubBlocks];
    KL_NO_UNROLL
    for (int sub_block = 0; sub_block < count; ++sub_block) fitted[sub_block] = fit(sub_block * length, length);
    if (s_.sub_block != 0) whole = super_scale(s_, fitted, count, unit_);
    KL_NO_UNROLL
    for (int sub_block = 0; sub_block < count; ++sub_block) {
      const Scale chosen = choose(sub_block * length, length, whole, fitted[sub_block]);
      block_.put_scale(sub_block, chosen);
      put_codes(sub_block * length, length, line_of(s_, chosen, inverse_unit_));
    }
  }

 private:
  static constexpr int kHeld = Backend::kHeld;

  // Finds the block's units. False if it holds a fault.
  KL_PORTABLE bool survey() {
    u32 largest = 0;
    u32 heaviest = 0;
    float total = 0;  // Of the magnitudes, over 2^32.
    KL_NO_UNROLL
    for (int from = 0; from < block_.length; from += kHeld) {
      const int count = lesser(block_.length - from, kHeld);
      load(from, count);
      for (int i = 0; i < count; ++i) {
        largest = greater(largest, magnitude_bits(values_[i]));
        heaviest = greater(heaviest, bits_of(weights_[i] + 0.0F));
      }
      for (int i = 0; i < count && job_.starts.emphasis > 0; ++i)
        total += rounded_product(magnitude_of(values_[i]), 0x1p-32F);
      if (largest <= bits_of(s_.limit) && heaviest < kInfinityBits) continue;
      report_first_fault(from);
      return false;
    }
    const auto exponent_of = [](u32 bits) { return lesser(greater(bits >> 23, 1U), 253U); };
    unit_ = float_from_bits(exponent_of(largest) << 23);
    inverse_unit_ = float_from_bits((254 - exponent_of(largest)) << 23);
    inverse_weight_ = float_from_bits((254 - exponent_of(heaviest)) << 23);
    // Values that fit f16 or bf16 must still do so when they are decoded.
    const float top = float_from_bits(largest);
    const float ceiling = top <= kLargestHalf ? kLargestHalf : (top <= 0x1.fep127F ? 0x1.fep127F : kLargestFloat);
    ceiling_ = top > ceiling / 16 ? ceiling : 0;
    const float mean = rounded_product(total, inverse_unit_) / static_cast<float>(block_.length);
    emphasis_ = total >= 0x1p-100F ? rounded_product(job_.starts.emphasis, 0x1p-32F) / mean : 0;
    if (block_.length <= kHeld) normalize(0, block_.length);
    return true;
  }

  KL_PORTABLE void report_first_fault(int from) const {
    for (int i = 0;; ++i) {
      const i64 at = job_.origin + block_.first + from + i;
      if (bits_of(weights_[i] + 0.0F) >= kInfinityBits)
        return backend_.report(Fault::kBadImportance, importance_at(at));
      if (magnitude_bits(values_[i]) > bits_of(s_.limit))
        return backend_.report(is_finite(values_[i]) ? Fault::kTooLarge : Fault::kNotFinite, at);
    }
  }

  [[nodiscard]] KL_PORTABLE i64 importance_at(i64 value) const {
    return value / job_.matrix_values * job_.columns + value % job_.columns;
  }

  KL_PORTABLE void load(int from, int count) {
    const i64 first = block_.first + from;
    with_float_type(job_.x_dtype, [&]<class T>(T) {
      for (int i = 0; i < count; ++i) values_[i] = static_cast<const T*>(job_.x)[first + i].widen();
    });
    for (int i = count; i < round_up(count, kRunLength) + kHalfRun; ++i) values_[i] = 0;
    if (job_.importance == nullptr) {
      for (int i = 0; i < count; ++i) weights_[i] = 1;
      return;
    }
    KL_NO_UNROLL
    for (int done = 0; done < count;) {
      const i64 at = job_.origin + first + done;
      const auto in_row = static_cast<int>(lesser<i64>(count - done, job_.columns - at % job_.columns));
      const float* own = job_.importance + importance_at(at);
      for (int i = 0; i < in_row; ++i) weights_[done + i] = own[i];
      done += in_row;
    }
  }

  KL_PORTABLE void normalize(int from, int count) {
    constexpr float kLeastWeight = 0x1p-30F;
    const float inverse_unit = inverse_unit_;
    const float inverse_weight = inverse_weight_;
    const float emphasis = emphasis_;
    for (int i = 0; i < count; ++i) {
      const float value = values_[i] = rounded_product(values_[i], inverse_unit);
      const float extra = greater(rounded_product(magnitude_of(value), emphasis) - 0.5F, kLeastWeight);
      weights_[i] = rounded_product(weights_[i], inverse_weight) + extra;
    }
    held_from_ = from;
    held_count_ = count;
  }

  // Calls visit(place, count, at) for the pieces of these values. Each lies at `at` in the arrays.
  template <class Visitor>
  KL_PORTABLE void for_each_piece(int from, int length, const Visitor& visit) {
    KL_NO_UNROLL
    for (int place = from; place < from + length; place += kHeld) {
      const int count = lesser(from + length - place, kHeld);
      if (place < held_from_ || place + count > held_from_ + held_count_) {
        load(place, count);
        normalize(place, count);
      }
      visit(place, count, place - held_from_);
    }
  }

  // Gives the index of the line of least error.
  KL_PORTABLE int try_lines(int from, int length, Freedom freedom) {
    for (int i = 0; i < kLines; ++i)
      lines_.errors[i] = lines_.misses[i] = lines_.steps[i] = lines_.products[i] = lines_.squares[i] = 0;
    lines_.weight = 0;
    const int line_count = line_count_of(s_);
    for_each_piece(from, length, [&](int /*place*/, int count, int at) {
      if (s_.book.grid_points > 0) {
        add_grid_sums(backend_, s_.book, values_ + at, weights_ + at, count, line_count, lines_);
      } else {
        backend_.add_sums(s_.book, values_ + at, weights_ + at, count, lines_);
      }
    });
    backend_.solve(freedom, lines_);
    int best = 0;
    float least = lines_.errors[0];
    for (int i = 1; i < line_count; ++i) {
      best = lines_.errors[i] < least ? i : best;
      least = lesser(least, lines_.errors[i]);
    }
    return best;
  }

  KL_PORTABLE void set_line(int index, const Line& line) {
    lines_.scales[index] = line.scale;
    lines_.zeros[index] = line.zero;
  }

  KL_PORTABLE Line fit(int from, int length) {
    Span span{kLargestFloat, -kLargestFloat};
    for_each_piece(from, length, [&](int /*place*/, int count, int at) {
      for (int i = at; i < at + count; ++i) span = {lesser(span.lowest, values_[i]), greater(span.highest, values_[i])};
    });
    // The neighbours of these scales cover all that is worth trying.
    if (s_.scales == Scales::kE4m3 || s_.scales == Scales::kE8m0)
      return {greater(magnitude_of(span.lowest), magnitude_of(span.highest)) / s_.book.highest, 0};
    start_lines(s_, job_.starts, span, lines_);
    const Freedom with_zero = s_.zeros == Zeros::kFloat ? Freedom::kAnyZero : Freedom::kPositiveZero;
    int best = 0;
    KL_NO_UNROLL
    for (int pass = 0; pass < job_.starts.passes; ++pass)
      best = try_lines(from, length,
                       s_.zeros == Zeros::kNone || s_.zeros == Zeros::kInteger ? Freedom::kScale : with_zero);
    return {lines_.scales[best], lines_.zeros[best]};
  }

  // A block with one scale tries all of the lines that `fit` left.
  KL_PORTABLE Scale choose(int from, int length, const Scale& whole, const Line& fitted) {
    const bool is_float = s_.scales == Scales::kFloat;
    const Scale below = is_float ? whole : multiples_below(s_, whole, fitted, unit_);
    Line before[kLines];  // Half the size of the candidates, which a GPU's stack has no room for.
    const auto candidate = [&](int i) {
      const Scale own = is_float ? stored_line(s_, before[i], unit_) : neighbour_of(s_, below, i);
      return ceiling_ > 0 ? held_under(s_, own, ceiling_) : own;
    };
    KL_NO_UNROLL
    for (int i = 0; i < kLines; ++i) {
      before[i] = {lines_.scales[i], lines_.zeros[i]};
      set_line(i, line_of(s_, candidate(i), inverse_unit_));
    }
    return candidate(try_lines(from, length, Freedom::kNone));
  }

  KL_PORTABLE void put_codes(int from, int length, const Line& line) {
    for_each_piece(from, length, [&](int place, int count, int at) {
      const int step = s_.book.grid_points > 0 ? kOctetLength : kRunLength;
      KL_NO_UNROLL
      for (int i = 0; i < count; i += step) {
        if (s_.book.grid_points > 0) {
          const RoundedOctet octet(backend_, s_.book, values_ + at + i, weights_ + at + i, line.scale);
          block_.put_octet((place + i) / kOctetLength, octet.points, octet.signs);
        } else {
          int ranks[kRunLength];
          backend_.round_run(s_.book, line, values_ + at + i, ranks);
          const int left = s_.sub_block != 0 ? s_.sub_block : block_.stored_length() - place - i;
          block_.put_ranks(place + i, ranks, lesser(left, kRunLength));
        }
      }
    });
  }

  const Backend& backend_;
  const BlocksJob& job_;
  const Scheme& s_;
  StoredBlock block_;
  Lines& lines_;
  float unit_ = 1;  // A power of two near the block's largest magnitude.
  float inverse_unit_ = 1;
  float inverse_weight_ = 1;
  float emphasis_ = 0;
  float ceiling_ = 0;  // 0 if no code can decode to near it.
  int held_from_ = 0;
  int held_count_ = 0;
  float values_[kHeld + kHalfRun];  // Zeros follow those that are held, since whole runs are rounded.
  float weights_[kHeld];
};

}  // namespace kernlet::search
