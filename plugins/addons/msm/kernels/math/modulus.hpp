// What Montgomery's arithmetic derives from a prime. R is 2 to the width of the prime's limbs.
#pragma once

#include "plugins/addons/msm/kernels/math/natural.hpp"

namespace kernlet::msm {

// Device code cannot refer to a constant's storage, so each function copies one.
template <class Prime>
struct Modulus {
  using Number = decltype(Prime::value());

  static constexpr Number kValue = Prime::value();
  static constexpr Number kTwice = kValue << 1;
  static constexpr Number kR = constants::scaled(Number{1}, Number::kBits, kValue);
  static constexpr Number kRSquared = constants::scaled(kR, Number::kBits, kValue);
  static constexpr Limb kNegativeInverse = constants::negative_inverse(kValue[0]);
  static constexpr int kBitLength = kValue.bit_length();

#define KL_COPY_OF(function, constant) \
  static KL_INLINE Number function() { \
    constexpr Number kCopy = constant; \
    return kCopy;                      \
  }
  KL_COPY_OF(value, kValue)
  KL_COPY_OF(twice, kTwice)
  KL_COPY_OF(r, kR)
  KL_COPY_OF(r_squared, kRSquared)
#undef KL_COPY_OF
};

}  // namespace kernlet::msm
