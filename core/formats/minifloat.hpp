// Floating-point numbers of 8 and 4 bits: a sign, an exponent and a mantissa, with subnormals.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet {

// Codes above kLargestCode are NaN, but for the first if the type has an infinity.
template <int kExponentBits, int kMantissaBits, u32 kLargestCode, bool kHasInfinity = false>
struct Minifloat {
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  // The lowest exponent of a normal number, with f32's bias.
  static constexpr u32 kLowestExponent = 129 - (1 << (kExponentBits - 1));

  static KL_PORTABLE float decode(u32 code) {
    const u32 magnitude = code & ((1U << kSignBit) - 1);
    u32 bits = (magnitude << kDroppedBits) + ((kLowestExponent - 1) << 23);
    if (magnitude >> kMantissaBits == 0) {
      bits = bits_of(static_cast<float>(magnitude) * float_from_bits((kLowestExponent - kMantissaBits) << 23));
    }
    if (magnitude > kLargestCode) bits = kHasInfinity && magnitude == kLargestCode + 1 ? kInfinityBits : kNanBits;
    return float_from_bits(bits | (code >> kSignBit) << 31);
  }

  static KL_PORTABLE float largest() { return decode(kLargestCode); }

  // Rounds a finite value to nearest even, and saturates.
  static KL_PORTABLE u32 encode(float value) {
    const u32 magnitude = lesser(magnitude_bits(value), bits_of(largest()));
    const u32 exponent = greater(magnitude & kInfinityBits, kLowestExponent << 23);
    // Floats just above this one are as far apart as the codes are here, so the sum does the rounding.
    const u32 base = exponent + (kDroppedBits << 23);
    const u32 steps = bits_of(rounded_sum(float_from_bits(magnitude), float_from_bits(base))) - base;
    return steps + ((exponent - (kLowestExponent << 23)) >> kDroppedBits) + (bits_of(value) >> 31 << kSignBit);
  }
};

using E4m3 = Minifloat<4, 3, 0x7E>;
using E5m2 = Minifloat<5, 2, 0x7B, true>;
using E2m1 = Minifloat<2, 1, 7>;

// Twice E2M1's levels, which are integers. Code 8 is +0.
KL_PORTABLE constexpr Levels doubled_e2m1() { return {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}}; }

// The low seven bits of an E4M3, with 480 in place of NaN. Shifted into f16's fields they give that over 256.
KL_PORTABLE float e4m3_magnitude(u32 code) { return F16{static_cast<u16>((code & 0x7F) << 7)}.widen() * 256; }

// E8M0, the scale of the MX formats: the byte e stands for 2^(e - 127), or for NaN if it is 255.
struct E8m0 {
  static KL_PORTABLE float decode(u32 exponent) {
    if (exponent == 255) return float_from_bits(kNanBits);
    return exponent == 0 ? 0x1p-127F : float_from_bits(exponent << 23);
  }
  // Takes what `decode` gives.
  static KL_PORTABLE u8 encode(float scale) { return static_cast<u8>(bits_of(scale) >> 23); }
};

}  // namespace kernlet
