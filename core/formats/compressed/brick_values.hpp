// Turns a brick's values into the 32-bit integers that are predicted, and back.
#pragma once

#include "core/formats/compressed/quantizer.hpp"
#include "core/formats/compressed/summary.hpp"

namespace kernlet::compressed {

// The three lowest integers stand for what is no number of steps.
constexpr int kUsual = -0x7FFFFFFF - 1;  // The brick's usual exception.
constexpr int kOther = kUsual + 1;       // Another exception, which is stored verbatim.
constexpr int kAbsent = kUsual + 2;      // A place outside the brick.

template <class Real>
struct BrickValues {
  using Bits = typename Precision<Real>::Integer;
  using Signed = typename Precision<Real>::Signed;

  int dtype;
  bool is_exact;
  int low_bits;
  Bits usual;

  static KL_PORTABLE BrickValues of(const BrickHead& head, int dtype) {
    return {dtype, head.kind == BrickHead::kExact, sizeof(Real) == 8 ? 16 * head.low_halves : 0,
            static_cast<Bits>(head.usual_bits())};
  }

  [[nodiscard]] KL_PORTABLE Real widen(Bits bits) const {
    if constexpr (sizeof(Real) == 4) {
      if (dtype == F16::kDtype) return F16{static_cast<u16>(bits)}.widen();
      if (dtype == Bf16::kDtype) bits <<= 16;
    }
    return real_from_bits(bits);
  }

  // The type must hold the value exactly.
  [[nodiscard]] KL_PORTABLE Bits narrow(Real value) const {
    if constexpr (sizeof(Real) == 4) {
      if (dtype == F16::kDtype) return F16::from(value).bits;
      if (dtype == Bf16::kDtype) return bits_of(value) >> 16;
    }
    return bits_of(value);
  }

  // The top of a value's steps, or of its bits in an order that sorts as the values do.
  [[nodiscard]] KL_PORTABLE int integer_of(Bits bits, const Quantizer<Real>& quantizer) const {
    if (is_exact) return integer_from(bits, in_order(bits), is_summarized(real_from_bits(bits), quantizer.fill));
    const auto [steps, is_accepted] = quantizer.quantize(widen(bits));
    return integer_from(bits, steps, is_accepted);
  }

  // The halfwords that are stored beside the integer.
  [[nodiscard]] KL_PORTABLE int rest_halves(int integer) const {
    return integer == kOther ? bytes_of_dtype(dtype) / 2 : (integer > kAbsent ? low_bits / 16 : 0);
  }
  [[nodiscard]] KL_PORTABLE Bits rest_of(int integer, Bits bits, const Quantizer<Real>& quantizer) const {
    return integer == kOther ? bits : (is_exact ? in_order(bits) : quantizer.quantize(widen(bits)).steps);
  }

  [[nodiscard]] KL_PORTABLE Bits restore(int integer, Bits rest, Real step) const {
    auto whole = static_cast<Bits>(Signed{integer});
    if constexpr (sizeof(Real) == 8) whole = whole << low_bits | rest;
    const Bits own = is_exact ? in_order(whole) : narrow(Quantizer<Real>::restore(whole, step));
    return integer == kUsual ? usual : (integer == kOther ? rest : own);
  }

 private:
  [[nodiscard]] KL_PORTABLE int integer_from(Bits bits, Bits whole, bool is_accepted) const {
    const Signed top = is_accepted ? static_cast<Signed>(whole) >> (sizeof(Real) == 8 ? low_bits : 0) : kAbsent;
    const Signed exception = bits == usual ? kUsual : kOther;
    constexpr auto kLowest = static_cast<Bits>(Signed{kAbsent + 1});
    return static_cast<int>(static_cast<Bits>(top) - kLowest <= Bits{0x7FFFFFFF} - kLowest ? top : exception);
  }

  static KL_PORTABLE Bits in_order(Bits bits) {
    return bits ^ static_cast<Bits>(static_cast<Signed>(bits) >> (8 * sizeof(Bits) - 1)) >> 1;
  }
};

// What a sample of a brick says about its kind and its usual exception. The fields are maxima and sums.
template <class Real>
struct Survey {
  using Bits = typename Precision<Real>::Integer;

  Bits largest_steps = 0;
  Bits usual_key = 0;  // The fill value ranks highest, and then the largest magnitude.
  // Four for each finite value that has no steps, less one for each value. One that repeats is taken for a marker.
  int misfits = 0;

  KL_PORTABLE void add(Bits bits, Bits before, int dtype, const Quantizer<Real>& quantizer) {
    const Real value = BrickValues<Real>{dtype, false, 0, 0}.widen(bits);
    const auto [steps, is_accepted] = quantizer.quantize(value);
    const bool is_number = is_summarized(value, quantizer.fill);
    misfits += !is_accepted && is_number && bits != before ? 3 : -1;
    if (is_accepted) {
      largest_steps = greater<Bits>(largest_steps, (steps & kTopBit<Bits>) != 0 ? 0 - steps : steps);
    } else {
      usual_key =
          greater<Bits>(usual_key, value == quantizer.fill ? ~Bits{0} : bits << 1 | bits >> (8 * sizeof(Bits) - 1));
    }
  }

  // A head without its weights. 16-bit values are never exact.
  [[nodiscard]] KL_PORTABLE BrickHead head(int dtype, const Quantizer<Real>& quantizer) const {
    const bool is_exact = bytes_of_dtype(dtype) > 2 && (quantizer.step == 0 || misfits > 0);
    BrickHead head = BrickHead::of(is_exact ? BrickHead::kExact : BrickHead::kSteps);
    if constexpr (sizeof(Real) == 8)
      head.low_halves = is_exact || largest_steps >> 46 != 0 ? 2 : (largest_steps >> 30 != 0 ? 1 : 0);
    if (usual_key != 0 && !(quantizer.has_fill && usual_key == ~Bits{0})) {
      head.set_usual(usual_key >> 1 | usual_key << (8 * sizeof(Bits) - 1));
    } else if (quantizer.has_fill) {
      head.set_usual(BrickValues<Real>{dtype, false, 0, 0}.narrow(quantizer.fill));
    } else {
      head.set_usual(sizeof(Real) == 8
                         ? bits_of(no_fill())
                         : (dtype == F16::kDtype ? 0x7E00 : kNanBits >> (dtype == Bf16::kDtype ? 16 : 0)));
    }
    return head;
  }
};

}  // namespace kernlet::compressed
