// Unsigned numbers of a fixed width. A GPU's limbs have 32 bits and a CPU's 64, in the same little-endian bytes.
#pragma once

#include "core/formats/numbers.hpp"

#ifdef __CUDACC__
#include "plugins/addons/msm/kernels/ptx/carry.cuh"
#define KL_INLINE __device__ __forceinline__
#define KL_CALLED __device__ __noinline__ inline
#else
#define KL_INLINE inline
#define KL_CALLED [[gnu::noinline]] inline
#endif

// A CPU keeps limbs in registers only if it unrolls their loops too.
#if defined(__CUDACC__) || defined(__clang__)
#define KL_EACH_LIMB _Pragma("unroll")
#else
#define KL_EACH_LIMB _Pragma("GCC unroll 12")
#endif

namespace kernlet::msm {

#ifdef __CUDACC__
using Limb = u32;
constexpr int kAlignment = 16;
template <class T>
using Passed = T;  // To a function that is called: in registers.
#else
using Limb = u64;
constexpr int kAlignment = 8;
template <class T>
using Passed = const T&;
#endif
constexpr int kLimbBits = 8 * sizeof(Limb);

template <int kWidth>
struct alignas(kAlignment) Natural {
  static constexpr int kBits = kWidth;
  static constexpr int kBytes = kBits / 8;
  static constexpr int kLimbs = kBits / kLimbBits;

  Limb limbs[kLimbs];

  KL_PORTABLE constexpr Limb& operator[](int index) { return limbs[index]; }
  KL_PORTABLE constexpr const Limb& operator[](int index) const { return limbs[index]; }
  [[nodiscard]] KL_PORTABLE constexpr bool bit(int index) const {
    return (limbs[index / kLimbBits] >> index % kLimbBits & 1) != 0;
  }
  [[nodiscard]] KL_PORTABLE constexpr u32 byte(int index) const {
    return static_cast<u32>(limbs[index * 8 / kLimbBits] >> index * 8 % kLimbBits & 0xFF);
  }
  [[nodiscard]] KL_PORTABLE constexpr int bit_length() const {
    int length = kBits;
    while (length > 0 && !bit(length - 1)) --length;
    return length;
  }
};

template <int kBits>
KL_PORTABLE constexpr bool operator==(const Natural<kBits>& a, const Natural<kBits>& b) {
  Limb differences = 0;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) differences |= a[i] ^ b[i];
  return differences == 0;
}

// Both shift by 1 to kLimbBits - 1.
template <int kBits>
KL_PORTABLE constexpr Natural<kBits> operator<<(Natural<kBits> a, int bits) {
  KL_EACH_LIMB
  for (int i = a.kLimbs - 1; i > 0; --i) a[i] = a[i] << bits | a[i - 1] >> (kLimbBits - bits);
  a[0] <<= bits;
  return a;
}

template <int kBits>
KL_PORTABLE constexpr Natural<kBits> operator>>(Natural<kBits> a, int bits) {
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs - 1; ++i) a[i] = a[i] >> bits | a[i + 1] << (kLimbBits - bits);
  a[a.kLimbs - 1] >>= bits;
  return a;
}

// For deriving constants when compiling. It has no use for a processor's carry flag.
namespace constants {

template <int kBits>
KL_PORTABLE constexpr Natural<kBits> from_hex(const char* digits) {
  Natural<kBits> number{};
  for (; *digits != 0; ++digits) {
    number = number << 4;
    number[0] |= *digits <= '9' ? *digits - '0' : *digits - 'a' + 10;
  }
  return number;
}

// Gives the carry. With `negates`, it subtracts, and the carry says that b was no larger.
template <int kBits>
KL_PORTABLE constexpr bool add_to(Natural<kBits>& a, const Natural<kBits>& b, bool negates = false) {
  bool carry = negates;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) {
    const Limb sum = a[i] + (negates ? ~b[i] : b[i]) + (carry ? 1 : 0);
    carry = sum < a[i] || (carry && sum == a[i]);
    a[i] = sum;
  }
  return carry;
}

// a 2^exponent mod p, for a below p, which is odd and leaves the top bit clear.
template <int kBits>
KL_PORTABLE constexpr Natural<kBits> scaled(Natural<kBits> a, int exponent, const Natural<kBits>& p) {
  for (; exponent > 0; --exponent) {
    a = a << 1;
    if (Natural<kBits> less = a; add_to(less, p, true)) a = less;
  }
  for (; exponent < 0; ++exponent) {
    if (a.bit(0)) add_to(a, p);
    a = a >> 1;
  }
  return a;
}

// -1 / odd, modulo the size of a limb. Each of Newton's steps doubles the bits that are right.
KL_PORTABLE constexpr Limb negative_inverse(Limb odd) {
  Limb inverse = 1;
  for (int step = 0; step < 6; ++step) inverse *= 2 - odd * inverse;
  return 0 - inverse;
}

}  // namespace constants

// The sum must fit, or else it wraps.
template <int kBits>
KL_INLINE Natural<kBits> operator+(Natural<kBits> a, const Natural<kBits>& b) {
#ifdef __CUDACC__
  a[0] = ptx::add_cc(a[0], b[0]);
  KL_EACH_LIMB
  for (int i = 1; i < a.kLimbs; ++i) a[i] = ptx::addc_cc(a[i], b[i]);
#elif defined(__x86_64__)
  unsigned char carry = 0;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) carry = __builtin_ia32_addcarryx_u64(carry, a[i], b[i], &a[i]);
#else
  constants::add_to(a, b);
#endif
  return a;
}

// Gives a mask of ones if b was larger.
template <int kBits>
KL_INLINE Limb subtract_from(Natural<kBits>& a, const Natural<kBits>& b) {
#ifdef __CUDACC__
  a[0] = ptx::sub_cc(a[0], b[0]);
  KL_EACH_LIMB
  for (int i = 1; i < a.kLimbs; ++i) a[i] = ptx::subc_cc(a[i], b[i]);
  return ptx::subc_cc(0, 0);
#elif defined(__x86_64__)
  unsigned char carry = 1;
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) carry = __builtin_ia32_addcarryx_u64(carry, a[i], ~b[i], &a[i]);
  return Limb{carry} - 1;
#else
  return constants::add_to(a, b, true) ? 0 : ~Limb{0};
#endif
}

template <int kBits>
KL_INLINE bool operator<(Natural<kBits> a, const Natural<kBits>& b) {
  return subtract_from(a, b) != 0;
}

// With no branch.
template <int kBits>
KL_INLINE Natural<kBits> select(bool takes_first, Natural<kBits> a, const Natural<kBits>& b) {
  KL_EACH_LIMB
  for (int i = 0; i < a.kLimbs; ++i) {
#ifdef __CUDACC__
    a[i] = takes_first ? a[i] : b[i];
#else
    a[i] = b[i] ^ ((a[i] ^ b[i]) & (0 - Limb{takes_first}));
#endif
  }
  return a;
}

template <int kBits>
KL_INLINE Natural<kBits> plus_if(bool adds, Natural<kBits> a, const Natural<kBits>& b) {
#ifdef __CUDACC__
  ptx::add_cc_if(adds, a[0], b[0]);
  KL_EACH_LIMB
  for (int i = 1; i < a.kLimbs; ++i) ptx::addc_cc_if(adds, a[i], b[i]);
  return a;
#else
  return a + select(adds, b, {});
#endif
}

// a - b, or a if that is smaller.
template <int kBits>
KL_INLINE Natural<kBits> less_if_possible(const Natural<kBits>& a, const Natural<kBits>& b) {
  Natural<kBits> difference = a;
  const bool is_smaller = subtract_from(difference, b) != 0;
  return select(is_smaller, a, difference);
}

// Of a limb that is not 0.
KL_INLINE int trailing_zeros(Limb limb) {
#ifdef __CUDACC__
  return __ffs(limb) - 1;
#else
  return __builtin_ctzll(limb);
#endif
}

// At any address.
template <int kBits>
KL_INLINE Natural<kBits> load_little_endian(const u8* bytes) {
  Natural<kBits> number;
#ifdef __CUDACC__
  const auto address = reinterpret_cast<u64>(bytes);
  if (address % kAlignment == 0) return *reinterpret_cast<const Natural<kBits>*>(bytes);
  KL_EACH_LIMB
  for (int i = 0; i < number.kLimbs; ++i, bytes += 4) {
    number[i] = address % 4 == 0 ? *reinterpret_cast<const u32*>(bytes)
                                 : bytes[0] | bytes[1] << 8 | bytes[2] << 16 | u32{bytes[3]} << 24;
  }
#else
  __builtin_memcpy(&number, bytes, sizeof(number));
#endif
  return number;
}

template <int kBits>
KL_INLINE void store_little_endian(u8* bytes, const Natural<kBits>& number) {
#ifdef __CUDACC__
  if (reinterpret_cast<u64>(bytes) % kAlignment == 0) {
    *reinterpret_cast<Natural<kBits>*>(bytes) = number;
    return;
  }
  KL_EACH_LIMB
  for (int i = 0; i < number.kBytes; ++i) bytes[i] = number.byte(i);
#else
  __builtin_memcpy(bytes, &number, sizeof(number));
#endif
}

template <int kBits>
KL_INLINE Natural<kBits> with_bytes_reversed(const Natural<kBits>& number) {
  Natural<kBits> reversed;
  KL_EACH_LIMB
  for (int i = 0; i < number.kLimbs; ++i) {
#ifdef __CUDACC__
    reversed[number.kLimbs - 1 - i] = __byte_perm(number[i], 0, 0x0123);
#else
    reversed[number.kLimbs - 1 - i] = __builtin_bswap64(number[i]);
#endif
  }
  return reversed;
}

}  // namespace kernlet::msm
