// Montgomery's product on a CPU.
#pragma once

#include "plugins/addons/msm/kernels/math/modulus.hpp"

namespace kernlet::msm {

// A row adds factor a to the limbs from `sum` on, one more than a has, and must not overflow them.
struct PortableRow {
  template <int kBits>
  [[gnu::always_inline]] static void add(Limb* sum, const Natural<kBits>& a, Limb factor) {
    Limb carry = 0;
    KL_EACH_LIMB
    for (int i = 0; i < a.kLimbs; ++i) {
      const __uint128_t own = __uint128_t{a[i]} * factor + sum[i] + carry;
      sum[i] = static_cast<Limb>(own);
      carry = static_cast<Limb>(own >> kLimbBits);
    }
    sum[a.kLimbs] += carry;
  }
};

#ifdef __x86_64__
// With one chain of carries for the products' low limbs, and another for the high ones. No compiler writes that.
struct AdxRow {
  static bool is_supported() noexcept {
    constexpr u32 kBmi2AndAdx = 1U << 8 | 1U << 19;
    const auto cpuid = [](u32 leaf, u32& b) {
      u32 subleaf = 0;
      u32 unused = 0;
      asm("cpuid" : "+a"(leaf), "=b"(b), "+c"(subleaf), "=d"(unused));
      return leaf;
    };
    u32 features = 0;
    if (cpuid(0, features) < 7) return false;
    cpuid(7, features);
    return (features & kBmi2AndAdx) == kBmi2AndAdx;
  }

#define KL_START "xor %k[low], %k[low]\n"
#define KL_STEP(own, next) \
  "mulx 8*" #own "(%[a]), %[low], %[high]\n adox %[low], %" #own "\n adcx %[high], %" #next "\n"
#define KL_END(top) "mov $0, %k[low]\n adox %[low], %" #top
#define KL_OTHERS [low] "=&r"(low), [high] "=&r"(high) : [a] "r"(&a), "d"(factor), "m"(a) : "cc"
  template <int kBits>
  [[gnu::always_inline]] static void add(Limb* sum, const Natural<kBits>& a, Limb factor) {
    Limb low = 0;
    Limb high = 0;
    if constexpr (kBits == 256) {
      asm(KL_START KL_STEP(0, 1) KL_STEP(1, 2) KL_STEP(2, 3) KL_STEP(3, 4) KL_END(4)
          : "+&r"(sum[0]), "+&r"(sum[1]), "+&r"(sum[2]), "+&r"(sum[3]), "+&r"(sum[4]), KL_OTHERS);
    } else {
      static_assert(kBits == 384);
      asm(KL_START KL_STEP(0, 1) KL_STEP(1, 2) KL_STEP(2, 3) KL_STEP(3, 4) KL_STEP(4, 5) KL_STEP(5, 6) KL_END(6)
          : "+&r"(sum[0]), "+&r"(sum[1]), "+&r"(sum[2]), "+&r"(sum[3]), "+&r"(sum[4]), "+&r"(sum[5]), "+&r"(sum[6]),
            KL_OTHERS);
    }
  }
#undef KL_START
#undef KL_STEP
#undef KL_END
#undef KL_OTHERS
};

inline const bool kHasAdx = AdxRow::is_supported();
#endif

template <class Row, class Prime, int kBits>
[[gnu::noinline]] Natural<kBits> product_by_rows(const Natural<kBits>& a, const Natural<kBits>& b) {
  constexpr int kLimbs = Natural<kBits>::kLimbs;
  Limb sum[2 * kLimbs] = {};
  KL_EACH_LIMB
  for (int i = 0; i < kLimbs; ++i) {
    Row::add(sum + i, a, b[i]);
    Row::add(sum + i, Modulus<Prime>::kValue, sum[i] * Modulus<Prime>::kNegativeInverse);
  }
  Natural<kBits> result;
  KL_EACH_LIMB
  for (int i = 0; i < kLimbs; ++i) result[i] = sum[kLimbs + i];
  return result;
}

// a b / R modulo p, and at most a b / R + p. `a` is at most 2p.
template <class Prime, int kBits>
Natural<kBits> montgomery_product(const Natural<kBits>& a, const Natural<kBits>& b) {
#ifdef __x86_64__
  if (kHasAdx) return product_by_rows<AdxRow, Prime>(a, b);
#endif
  return product_by_rows<PortableRow, Prime>(a, b);
}

template <class Prime, int kBits>
Natural<kBits> montgomery_square(const Natural<kBits>& a) {
  return montgomery_product<Prime>(a, a);
}

}  // namespace kernlet::msm
