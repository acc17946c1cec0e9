// The members of groups.hpp on AVX2. A group fills such a vector, so AVX-512 takes these too.
#pragma once

#include "core/cpu/variants/prelude.hpp"

namespace kernlet::cpu {

template <class V>  // Each instruction set gets a copy of its own.
struct Avx2Groups {
  static u32 width_bits(const u32* integers) {
    const __m256i eight = load_words(integers);
    const u64 pair = any_of_four(_mm256_xor_si256(eight, _mm256_add_epi32(eight, eight)));
    return static_cast<u32>(pair | pair >> 32);
  }

  static u64 width_bits(const u64* integers) {
    const __m256i low = load_words(integers);
    const __m256i high = load_words(integers + 4);
    return any_of_four(_mm256_or_si256(_mm256_xor_si256(low, _mm256_add_epi64(low, low)),
                                       _mm256_xor_si256(high, _mm256_add_epi64(high, high))));
  }

  static std::array<u64, 2> merge_fours(const u32* integers, u32 offset, int width) {
    return merge_eight(load_words(integers), offset, width);
  }

  static std::array<u64, 2> merge_fours(const u64* integers, u64 offset, int width) {
    const __m256 lows = _mm256_shuffle_ps(_mm256_castsi256_ps(load_words(integers)),
                                          _mm256_castsi256_ps(load_words(integers + 4)), 0x88);
    return merge_eight(_mm256_permute4x64_epi64(_mm256_castps_si256(lows), 0xD8), static_cast<u32>(offset), width);
  }

  static void split_fours(u64 low, u64 high, u32 offset, int width, u32* integers) {
    store_words(integers, split_eight(low, high, offset, width));
  }

  static void split_fours(u64 low, u64 high, u64 offset, int width, u64* integers) {
    const __m256i eight = split_eight(low, high, static_cast<u32>(offset), width);
    store_words(integers, _mm256_cvtepi32_epi64(_mm256_castsi256_si128(eight)));
    store_words(integers + 4, _mm256_cvtepi32_epi64(_mm256_extracti128_si256(eight, 1)));
  }

  static void add_up(u32* integers, int count, u32 sum) {
    __m256i before = _mm256_set1_epi32(static_cast<int>(sum));
    for (int i = 0; i < count; i += compressed::kGroupLength) {
      __m256i sums = load_words(integers + i);
      sums = _mm256_add_epi32(sums, _mm256_slli_epi64(sums, 32));
      sums = _mm256_add_epi32(sums, _mm256_slli_si256(_mm256_shuffle_epi32(sums, 0x55), 8));
      const __m256i of_halves = _mm256_shuffle_epi32(sums, 0xFF);
      sums = _mm256_add_epi32(sums, _mm256_permute2x128_si256(of_halves, of_halves, 0x08));
      store_words(integers + i, _mm256_add_epi32(sums, before));
      before = _mm256_add_epi32(before, _mm256_permutevar8x32_epi32(sums, _mm256_set1_epi32(7)));
    }
  }

  static void add_up(u64* integers, int count, u64 sum) {
    __m256i before = _mm256_set1_epi64x(static_cast<i64>(sum));
    for (int i = 0; i < count; i += compressed::kGroupLength / 2) {
      __m256i sums = load_words(integers + i);
      sums = _mm256_add_epi64(sums, _mm256_slli_si256(sums, 8));
      const __m256i of_halves = _mm256_unpackhi_epi64(sums, sums);
      const __m256i crossed = _mm256_permute2x128_si256(of_halves, of_halves, 0x01);
      sums = _mm256_add_epi64(sums, _mm256_blend_epi32(_mm256_setzero_si256(), crossed, 0xF0));
      store_words(integers + i, _mm256_add_epi64(sums, before));
      before = _mm256_add_epi64(before, _mm256_add_epi64(of_halves, crossed));
    }
  }

 private:
  static __m256i load_words(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

  static void store_words(void* to, __m256i words) { _mm256_storeu_si256(static_cast<__m256i*>(to), words); }

  static __m256i split_eight(u64 low, u64 high, u32 offset, int width) {
    const __m256i fours = _mm256_permute4x64_epi64(
        _mm256_castsi128_si256(_mm_set_epi64x(static_cast<i64>(high), static_cast<i64>(low))), 0x50);
    const __m256i shifts = _mm256_set1_epi32(width);
    const __m256i pairs = _mm256_srlv_epi64(fours, _mm256_mul_epu32(shifts, _mm256_setr_epi64x(0, 2, 0, 2)));
    const __m256i eight = _mm256_srlv_epi32(_mm256_shuffle_epi32(pairs, 0xA0), _mm256_slli_epi64(shifts, 32));
    return _mm256_sub_epi32(_mm256_and_si256(eight, _mm256_set1_epi32((1 << width) - 1)),
                            _mm256_set1_epi32(static_cast<int>(offset)));
  }

  static std::array<u64, 2> merge_eight(__m256i eight, u32 offset, int width) {
    eight = _mm256_add_epi32(eight, _mm256_set1_epi32(static_cast<int>(offset)));
    eight = _mm256_sllv_epi32(eight, _mm256_set1_epi64x(i64{width} << 32));
    const __m256i pairs = _mm256_or_si256(eight, _mm256_srli_epi64(eight, 32));
    const __m128i four =
        _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(pairs, _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0)));
    const auto merged = [&](u64 two) { return static_cast<u32>(two) | two >> 32 << 2 * width; };
    return {merged(_mm_cvtsi128_si64(four)), merged(_mm_extract_epi64(four, 1))};
  }

  static u64 any_of_four(__m256i four) {
    const __m128i two = _mm_or_si128(_mm256_castsi256_si128(four), _mm256_extracti128_si256(four, 1));
    return _mm_cvtsi128_si64(_mm_or_si128(two, _mm_unpackhi_epi64(two, two)));
  }
};

}  // namespace kernlet::cpu
