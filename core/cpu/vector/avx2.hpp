// The vector layer on AVX2 with FMA. scalar.hpp describes the members.
//
// Only the code between the two macros is compiled for AVX2. A flag for the whole file would also cover the inline
// functions that it shares with others, and the linker might keep those copies for every processor.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "core/formats/format.hpp"

#if defined(__clang__)
#define KL_BEGIN_AVX2 _Pragma("clang attribute push(__attribute__((target(\"avx2,fma\"))), apply_to = function)")
#define KL_END_AVX2 _Pragma("clang attribute pop")
#else
#define KL_BEGIN_AVX2 _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,fma\")")
#define KL_END_AVX2 _Pragma("GCC pop_options")
#endif

KL_BEGIN_AVX2
namespace kernlet::cpu {

struct Avx2Vectors {
  static constexpr int kLanes = 8;
  using Floats = __m256;
  struct Table {
    __m256 low;
    __m256 high;
  };

  static Floats zero() { return _mm256_setzero_ps(); }
  static Floats load(const float* from) { return _mm256_loadu_ps(from); }
  static void store(float* to, Floats values) { _mm256_storeu_ps(to, values); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static float sum(Floats values) {
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
  }

  static Table scaled_table(const Levels& levels, float scale) {
    const __m256 factor = _mm256_set1_ps(scale);
    return {_mm256_mul_ps(load(&levels.of[0]), factor), _mm256_mul_ps(load(&levels.of[8]), factor)};
  }

  static Floats look_up_nibbles(const Table& table, const u8* codes) {
    int word = 0;
    std::memcpy(&word, codes, sizeof(word));
    const __m256i indices = _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24));
    // A permute reads an index's low three bits, and the blend its fourth, moved to the sign.
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, indices), _mm256_permutevar8x32_ps(table.high, indices),
                            _mm256_castsi256_ps(_mm256_slli_epi32(indices, 28)));
  }
};

}  // namespace kernlet::cpu
KL_END_AVX2
