// Moves vectors to and from memory, and between types.
#pragma once

#include "core/cpu/variants/prelude.hpp"

// Each instruction set's file compiles these for itself.
#define KL_VECTOR_HELPER [[gnu::always_inline]] static inline

namespace kernlet::cpu {

template <class Vector>
KL_VECTOR_HELPER Vector load_vector(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class Vector>
KL_VECTOR_HELPER void store_vector(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof(vector));
}

template <class To, class From>
KL_VECTOR_HELPER To as(From vector) {
  return reinterpret_cast<To>(vector);
}

// Taking 0 away changes no number, not even -0.
template <class Vector, class Number>
KL_VECTOR_HELPER Vector splat(Number number) {
  return number - Vector{};
}

template <class V, class Real>
using RealVector = std::conditional_t<sizeof(Real) == sizeof(float), typename V::Floats, typename V::Doubles>;

template <class V>
struct Conversions {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Words = typename V::Words;

  [[gnu::always_inline]] static Floats floats_of(Ints integers) { return __builtin_convertvector(integers, Floats); }

  [[gnu::always_inline]] static Floats load(const void* data, int dtype, i64 index) {
    if (dtype == F32::kDtype) return load_vector<Floats>(static_cast<const float*>(data) + index);
    const u16* from = static_cast<const u16*>(data) + index;
    return dtype == F16::kDtype ? V::load_halves(from) : as<Floats>(V::load_shorts(from) << 16);
  }

  // The results have the bits that F16::from and Bf16::from give.
  [[gnu::always_inline]] static void store(void* data, int dtype, i64 index, Floats values) {
    if (dtype == F32::kDtype) return store_vector(static_cast<float*>(data) + index, values);
    constexpr u32 kNan = 0x7FFF0000;
    const Words bits = as<Words>(values);
    const auto is_nan = as<Ints>(bits & 0x7FFFFFFFU) > static_cast<int>(kInfinityBits);
    u16* to = static_cast<u16*>(data) + index;
    if (dtype == F16::kDtype) return V::store_halves(to, as<Floats>(is_nan ? splat<Words>(kNan) | 0xFFFFU : bits));
    V::store_shorts(to, (is_nan ? splat<Words>(kNan) : bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
  }

  [[gnu::noinline]] static void widen(const void* from, int dtype, i64 count, float* to) {
    i64 i = 0;
    for (; i + V::kLanes <= count; i += V::kLanes) store_vector(to + i, load(from, dtype, i));
    if (i == count) return;
    const i64 size = bytes_of_dtype(dtype);
    u32 last[V::kLanes] = {};
    std::memcpy(last, static_cast<const u8*>(from) + i * size, (count - i) * size);
    const Floats values = load(last, dtype, 0);
    std::memcpy(to + i, &values, (count - i) * sizeof(float));
  }

  [[gnu::noinline]] static void narrow(const float* from, i64 count, void* to, int dtype) {
    i64 i = 0;
    for (; i + V::kLanes <= count; i += V::kLanes) store(to, dtype, i, load_vector<Floats>(from + i));
    if (i == count) return;
    const i64 size = bytes_of_dtype(dtype);
    u32 last[V::kLanes];
    store(last, dtype, 0, as<Floats>(V::load_first_words(from + i, static_cast<int>(count - i))));
    std::memcpy(static_cast<u8*>(to) + i * size, last, (count - i) * size);
  }
};

}  // namespace kernlet::cpu
