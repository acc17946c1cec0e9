// a * b + c with one rounding, from plain arithmetic, for a C library whose own fma is not exact.
#pragma once

#include <bit>

namespace kernlet {

// `Wide` holds the product exactly, and `Bits` is the unsigned integer of its size. The sum is first rounded to odd, so
// that the second rounding gives what a single one would.
template <class Wide, class Bits, class Real>
Real fused_through(Real a, Real b, Real c) {
  const Wide product = Wide{a} * b;
  const Wide sum = product + c;
  const Wide taken = sum - product;
  const Wide error = (product - (sum - taken)) + (c - taken);  // Exact. NaN if the sum is not finite.
  auto bits = std::bit_cast<Bits>(sum);
  if ((error < 0 || error > 0) && bits % 2 == 0) bits = (error > 0) == (sum > 0) ? bits + 1 : bits - 1;
  return static_cast<Real>(std::bit_cast<Wide>(bits));
}

}  // namespace kernlet
