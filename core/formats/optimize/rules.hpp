// What a step does to one value. Every operation rounds once, so every backend gives the same bits.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"
#include "core/formats/floats.hpp"
#include "core/formats/optimize/moments.hpp"

namespace kernlet::optimize {

enum class Rule : u8 { kAdam = 1, kAdamW, kLion, kSgd };

// One number of any of the types that a step or a rate may have, or `otherwise` if there is none.
KL_PORTABLE double read_number(const void* data, int dtype, double otherwise) {
  constexpr int kInt32 = 0x12000;
  if (data == nullptr) return otherwise;
  if (dtype == F32::kDtype) return *static_cast<const float*>(data);
  if (dtype == F64::kDtype) return *static_cast<const double*>(data);
  return dtype == kInt32 ? *static_cast<const int*>(data) : static_cast<double>(*static_cast<const i64*>(data));
}

struct Settings {
  double step;
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double dampening;
  Rule rule;
  bool maximizes;
  bool is_nesterov;

  // Reads a kl_optimize_options.
  template <class Options>
  static Settings of(const Options& o) {
    return {static_cast<double>(o.step),
            o.learning_rate,
            o.beta1,
            o.beta2,
            o.epsilon,
            o.weight_decay,
            o.dampening,
            static_cast<Rule>(o.rule),
            (o.flags & 1) != 0,
            (o.flags & 2) != 0};
  }

  [[nodiscard]] KL_PORTABLE bool has_second() const { return rule == Rule::kAdam || rule == Rule::kAdamW; }
};

// A value and its moments.
struct State {
  float value;
  float first;
  float second;
};

// One parameter's update, with the coefficients that all its values share worked out.
class Update {
 public:
  Update() = default;

  // A step below 1 or a rate that is not finite makes every value not finite, and so skips it.
  KL_PORTABLE Update(const Settings& s, double step, double rate, int dtype) {
    const bool decays_first = s.rule == Rule::kAdamW || s.rule == Rule::kLion;
    const bool starts_momentum = s.rule == Rule::kSgd && step < 2;
    const double first_keeps = s.rule == Rule::kLion ? s.beta2 : s.beta1;
    direction_ = s.maximizes ? -1.0F : 1.0F;
    added_decay_ = decays_first ? 0.0F : static_cast<float>(s.weight_decay);
    kept_ = decays_first ? static_cast<float>(1 - rounded_product(rate, s.weight_decay)) : 1.0F;
    first_ = starts_momentum ? Mix(0, 1) : Mix(first_keeps, 1 - (s.rule == Rule::kSgd ? s.dampening : first_keeps));
    second_ = Mix(s.beta2, 1 - s.beta2);
    ahead_ = s.rule == Rule::kLion ? Mix(s.beta1, 1 - s.beta1) : (s.is_nesterov ? Mix(s.beta1, 1) : Mix(1, 0));
    const bool is_step = step >= 1 && step < 0x1p63;
    double root = 1;
    if (s.has_second() && is_step) {
      // Adam's bias corrections are folded into the rate and epsilon.
      root = rounded_root(1 - power(s.beta2, static_cast<u64>(step)));
      rate = rate / (1 - power(s.beta1, static_cast<u64>(step))) * root;
    }
    epsilon_ = static_cast<float>(s.epsilon * root);
    descent_ = is_step ? static_cast<float>(-rate) : float_from_bits(kNanBits);
    dither_ = Dither(step);
    constexpr u32 kBf16Overflow = 0x7F7F8000;
    value_to_infinity_ =
        dtype == F32::kDtype ? 0 : kInfinityBits - (dtype == F16::kDtype ? bits_of(kHalfOverflow) : kBf16Overflow);
  }

  [[nodiscard]] KL_PORTABLE const Dither& dither() const { return dither_; }

  // Returns false if the value is skipped. kAdam also serves AdamW, which differs only in the coefficients.
  template <Rule kRule>
  KL_PORTABLE bool apply(float gradient, State& state) const {
    gradient = rounded_sum(rounded_product(gradient, direction_), rounded_product(state.value, added_decay_));
    State next{0, first_(state.first, gradient), 0};
    float move = 0;
    if constexpr (kRule == Rule::kLion) {
      const float ahead = ahead_(state.first, gradient);
      move = ahead > 0 ? 1.0F : (ahead < 0 ? -1.0F : 0.0F);
    } else if constexpr (kRule == Rule::kSgd) {
      move = ahead_(next.first, gradient);
    } else {
      next.second = second_(state.second, rounded_product(gradient, gradient));
      move = rounded_quotient(next.first, rounded_sum(root_of(next.second), epsilon_));
    }
    next.value = rounded_sum(rounded_product(state.value, kept_), rounded_product(move, descent_));
    // One comparison, so that a loop over values has no branch and becomes vector code.
    const u32 to_infinity = kInfinityBits - 1 - bits_of(kLargestMoment);
    const u32 moments = greater(magnitude_bits(next.first), magnitude_bits(next.second)) + to_infinity;
    const bool is_sound = greater(moments, magnitude_bits(next.value) + value_to_infinity_) < kInfinityBits;
    state = {is_sound ? next.value : state.value, is_sound ? next.first : state.first,
             is_sound ? next.second : state.second};
    return is_sound;
  }

 private:
  // A linear combination of an old and a new value.
  struct Mix {
    float of_old;
    float of_new;

    Mix() = default;
    KL_PORTABLE Mix(double old, double fresh) : of_old(static_cast<float>(old)), of_new(static_cast<float>(fresh)) {}
    KL_PORTABLE float operator()(float old, float fresh) const {
      return rounded_sum(rounded_product(old, of_old), rounded_product(fresh, of_new));
    }
  };

  static KL_PORTABLE double power(double base, u64 exponent) {
    double result = 1;
    for (; exponent != 0; exponent /= 2, base = rounded_product(base, base)) {
      if (exponent % 2 != 0) result = rounded_product(result, base);
    }
    return result;
  }

  static KL_PORTABLE float root_of(float value) {
#ifdef __CUDA_ARCH__
    return __fsqrt_rn(value);
#else
    return __builtin_sqrtf(value);
#endif
  }

  float direction_;
  float added_decay_;
  float kept_;
  Mix first_;
  Mix second_;
  Mix ahead_;  // The mix of the first moment and the gradient along which Lion and SGD move.
  float epsilon_;
  float descent_;
  u32 value_to_infinity_;  // Lifts the bits of a magnitude that overflows the values' type to those of infinity.
  Dither dither_;
};

// Calls `visit` with the rule as a template argument.
template <class Visitor>
KL_PORTABLE void with_rule(Rule rule, const Visitor& visit) {
  if (rule == Rule::kLion) return visit.template operator()<Rule::kLion>();
  if (rule == Rule::kSgd) return visit.template operator()<Rule::kSgd>();
  return visit.template operator()<Rule::kAdam>();
}

}  // namespace kernlet::optimize
