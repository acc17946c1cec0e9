// The vector layer on AVX2, with the extensions that came with it. scalar.hpp describes the members.
#pragma once

#include "core/cpu/compress/groups_avx2.hpp"
#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

struct Avx2Vectors {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));
  using Ints = int __attribute__((vector_size(32)));
  using Words = u32 __attribute__((vector_size(32)));
  using Groups = Avx2Groups<Avx2Vectors>;
  struct Table {
    Floats low;
    Floats high;
  };

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
  static float sum(Floats v) {
    const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }
  static double sum(Doubles v) { return (v[0] + v[2]) + (v[1] + v[3]); }

  static Ints load_bytes(const u8* from) { return as<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(from)))); }
  static Words load_shorts(const u16* from) { return as<Words>(_mm256_cvtepu16_epi32(piece(from))); }
  static void store_shorts(u16* to, Words words) {
    store_vector(to, _mm_packus_epi32(_mm256_castsi256_si128(raw(words)), _mm256_extracti128_si256(raw(words), 1)));
  }

  static Floats load_halves(const u16* from) { return _mm256_cvtph_ps(piece(from)); }
  static void store_halves(u16* to, Floats values) {
    store_vector(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static Words load_first_words(const void* from, int count) {
    return as<Words>(_mm256_maskload_epi32(static_cast<const int*>(from), raw(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count)));
  }

  static u32 mask_of(Ints comparison) { return _mm256_movemask_ps(as<__m256>(comparison)); }
  static Words expand(Words first, u32 mask) {
    return permuted(first, _pdep_u32(0x76543210, _pdep_u32(mask, 0x11111111) * 15));
  }
  static Words compress(Words all, u32 mask) {
    return permuted(all, _pext_u32(0x76543210, _pdep_u32(mask, 0x11111111) * 15));
  }

  static Table table_of(const float* sixteen) {
    return {load_vector<Floats>(sixteen), load_vector<Floats>(sixteen + 8)};
  }
  // A permute reads an index's low three bits, and the blend its fourth, moved to the sign.
  static Floats look_up(const Table& table, Ints codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, raw(codes)),
                            _mm256_permutevar8x32_ps(table.high, raw(codes)), as<Floats>(as<Words>(codes) << 28));
  }
  static Floats gather(const float* from, Ints at) { return _mm256_i32gather_ps(from, raw(at), sizeof(float)); }
  static Floats spread(const float* from, int shift) {
    return _mm256_blend_ps(_mm256_broadcast_ss(from), _mm256_broadcast_ss(from + (4 >> shift)), 0xF0);
  }

  template <int kStride, int kRepeats = 1>
  static Ints load_pieces(const u8* from) {
    if (kRepeats == 2) return as<Ints>(_mm256_broadcastsi128_si256(piece(from)));
    return as<Ints>(_mm256_set_m128i(piece(from + kStride), piece(from)));
  }
  template <int kStride, int kRepeats = 1>
  static Floats spread_halves(const u8* from) {
    const __m128i first = _mm_set1_epi16(load<short>(from));
    return _mm256_cvtph_ps(kRepeats == 2 ? first
                                         : _mm_blend_epi32(first, _mm_set1_epi16(load<short>(from + kStride)), 0xC));
  }

  // The instruction adds two products of an unsigned and a signed byte in 16 bits. Eight such sums fit for nibbles.
  static constexpr int kByteZero = 0;
  template <int kBits>
  struct Products {
    static Ints start(Ints base) { return kBits == 4 ? Ints{} : base; }
    static Ints add(Ints sums, Ints codes, Ints inputs) {
      if (kBits == 4) return as<Ints>(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(codes), raw(inputs))));
      return sums +
             pairs_added(_mm256_maddubs_epi16(_mm256_abs_epi8(raw(codes)), _mm256_sign_epi8(raw(inputs), raw(codes))));
    }
    static Ints finish(Ints sums, Ints base) { return kBits == 4 ? base + pairs_added(raw(sums)) : sums; }
  };

 private:
  static Words permuted(Words words, u32 nibbles) {
    return as<Words>(_mm256_permutevar8x32_epi32(raw(words), raw(nibbles >> Words{0, 4, 8, 12, 16, 20, 24, 28})));
  }
  template <class Vector>
  static __m256i raw(Vector vector) {
    return as<__m256i>(vector);
  }
  static __m128i piece(const void* from) { return load_vector<__m128i>(from); }
  static Ints pairs_added(__m256i shorts) { return as<Ints>(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1))); }
};

}  // namespace kernlet::cpu
