// A warp as a team that multiplies in the field. See Alone.
#pragma once

#include "plugins/addons/msm/kernels/tensor_reduction.cuh"

namespace kernlet::msm {

constexpr u32 kWholeWarp = ~0U;

// With kInlines, every product is written out where it is used. That is faster, as long as the loop fits the cache.
template <class Arch, bool kInlines>
struct WarpTeam {
  using Rare = WarpTeam<Arch, false>;

  static KL_INLINE bool any(bool condition) { return __any_sync(kWholeWarp, condition) != 0; }

  template <class Prime>
  static KL_INLINE Fp<Prime> product(const Fp<Prime>& a, const Fp<Prime>& b) {
    if constexpr (kInlines) return reduced<Prime>(wide_product(a.number, b.number));
    return called_product(a, b);
  }

  template <class Prime>
  static KL_INLINE Fp<Prime> square(const Fp<Prime>& a) {
    if constexpr (kInlines) return reduced<Prime>(wide_square(a.number));
    return called_product(a, a);
  }

  template <class Prime>
  static KL_INLINE Fp<Prime> cross(const Fp<Prime>& a, const Fp<Prime>& b, const Fp<Prime>& c, const Fp<Prime>& d) {
    if constexpr (!kInlines) return product(a, b) - product(c, d);
    auto negated = Modulus<Prime>::twice();
    subtract_from(negated, c.number);
    const Fp<Prime> sum = reduced<Prime>(wide_dot(a.number, b.number, negated, d.number));
    // It is below p + 8 p^2 / R.
    if constexpr (Modulus<Prime>::kBitLength <= negated.kBits - 3) return sum;
    return {less_if_possible(sum.number, Modulus<Prime>::twice())};
  }

 private:
  // Some Turing cards only emulate their tensor cores.
  template <class Prime, int kWideBits>
  static KL_INLINE Fp<Prime> reduced(const Natural<kWideBits>& wide) {
    if constexpr (Arch::kMmaDepth == 16) {
      return {reduce_together<Prime>(wide)};
    } else {
      return {montgomery_reduce<Prime>(wide)};
    }
  }

  template <class Prime>
  static __device__ __noinline__ Fp<Prime> called_product(Fp<Prime> a, Fp<Prime> b) {
    return reduced<Prime>(wide_product(a.number, b.number));
  }
};

}  // namespace kernlet::msm
