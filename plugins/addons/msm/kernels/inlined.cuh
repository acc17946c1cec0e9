// Products for the hot loops, which are written out where they are used. See Called.
#pragma once

#include "plugins/addons/msm/kernels/math/field.hpp"

namespace kernlet::msm {

struct Inlined {
  template <class Prime>
  static KL_INLINE Fp<Prime> product(const Fp<Prime>& a, const Fp<Prime>& b) {
    return {inlined_product<Prime>(a.number, b.number)};
  }

  template <class Prime>
  static KL_INLINE Fp<Prime> square(const Fp<Prime>& a) {
    return {inlined_square<Prime>(a.number)};
  }

  template <class Prime>
  static KL_INLINE Fp<Prime> cross(const Fp<Prime>& a, const Fp<Prime>& b, const Fp<Prime>& c, const Fp<Prime>& d) {
    return {inlined_cross<Prime>(a.number, b.number, c.number, d.number)};
  }
};

// Pascal makes a product from 16-bit ones, in so much code that no loop would fit.
template <class Arch, bool kInlines, bool kIsShort = (Arch::kMmaDepth > 0)>
struct HotProducts : Called {};
template <class Arch>
struct HotProducts<Arch, true, true> : Inlined {};

}  // namespace kernlet::msm
