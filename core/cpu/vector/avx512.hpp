// The vector layer on AVX-512 with VNNI. scalar.hpp describes the members.
#pragma once

#include "core/cpu/compress/groups_avx2.hpp"
#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

struct Avx512Vectors {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  using Floats = float __attribute__((vector_size(64)));
  using Doubles = double __attribute__((vector_size(64)));
  using Ints = int __attribute__((vector_size(64)));
  using Words = u32 __attribute__((vector_size(64)));
  using Table = Floats;
  using Groups = Avx2Groups<Avx512Vectors>;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
  static Floats clamp(Floats v, float most) {
    return _mm512_range_ps(v, _mm512_set1_ps(most), 2);  // The lesser magnitude, with v's sign.
  }
  static float sum(Floats v) { return _mm512_reduce_add_ps(v); }
  static double sum(Doubles v) { return _mm512_reduce_add_pd(v); }

  static Ints load_bytes(const u8* from) { return as<Ints>(_mm512_cvtepu8_epi32(piece(from))); }
  static Words load_shorts(const u16* from) { return as<Words>(_mm512_cvtepu16_epi32(load_vector<__m256i>(from))); }
  static void store_shorts(u16* to, Words words) { store_vector(to, _mm512_cvtepi32_epi16(raw(words))); }

  static Floats load_halves(const u16* from) { return _mm512_cvtph_ps(load_vector<__m256i>(from)); }
  static void store_halves(u16* to, Floats values) {
    store_vector(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static Words load_first_words(const void* from, int count) {
    return as<Words>(_mm512_maskz_loadu_epi32(static_cast<__mmask16>((1U << count) - 1), from));
  }

  static u32 mask_of(Ints comparison) { return _mm512_movepi32_mask(raw(comparison)); }
  static u32 mask_below(Words a, Words b) { return _mm512_cmplt_epu32_mask(raw(a), raw(b)); }
  static Words expand(Words first, u32 mask) {
    return as<Words>(_mm512_mask_expand_epi32(raw(first), mask, raw(first)));
  }
  static Words compress(Words all, u32 mask) { return as<Words>(_mm512_mask_compress_epi32(raw(all), mask, raw(all))); }

  static Table table_of(const float* sixteen) { return load_vector<Floats>(sixteen); }
  static Floats look_up(Table table, Ints codes) { return _mm512_permutexvar_ps(raw(codes), table); }
  static Floats gather(const float* from, Ints at) { return _mm512_i32gather_ps(raw(at), from, sizeof(float)); }
  static Floats spread(const float* from, int shift) {
    const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return look_up(_mm512_castps128_ps512(load_vector<__m128>(from)), lanes >> shift);
  }

  template <int kStride, int kRepeats = 1>
  static Ints load_pieces(const u8* from) {
    if (kRepeats == 2)
      return as<Ints>(_mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(piece(from)), 0xFF00, piece(from + kStride)));
    if (kStride == 18) {  // The even pieces are whole lanes of one load, and the odd ones of another.
      const Ints lanes = {0, 1, 2, 3, 19, 20, 21, 22, 9, 10, 11, 12, 28, 29, 30, 31};
      return as<Ints>(
          _mm512_permutex2var_epi32(load_vector<__m512i>(from), raw(lanes), load_vector<__m512i>(from + 6)));
    }
    __m512i pieces = _mm512_inserti32x4(_mm512_castsi128_si512(piece(from)), piece(from + kStride), 1);
    pieces = _mm512_inserti32x4(pieces, piece(from + i64{2} * kStride), 2);
    return as<Ints>(_mm512_inserti32x4(pieces, piece(from + i64{3} * kStride), 3));
  }
  template <int kStride, int kRepeats = 1>
  static Floats spread_halves(const u8* from) {
    constexpr auto kPlace = [](i64 index) { return index / kRepeats * kStride / 2 * 0x0001000100010001; };
    const __m512i places = _mm512_setr_epi64(kPlace(0), kPlace(1), kPlace(2), kPlace(3), 0, 0, 0, 0);
    const __m512i first = kStride < 16 ? _mm512_castsi128_si512(piece(from)) : load_vector<__m512i>(from);
    return _mm512_cvtph_ps(_mm512_castsi512_si256(
        3 * kStride < 64 ? _mm512_permutexvar_epi16(places, first)
                         : _mm512_permutex2var_epi16(first, places, load_vector<__m512i>(from + 64))));
  }

  static constexpr int kByteZero = 128;  // The instruction takes one operand as unsigned.
  template <int kBits>
  struct Products {
    static Ints start(Ints base) { return base; }
    // With the intrinsic, GCC copies the sums before and after.
    static Ints add(Ints sums, Ints codes, Ints inputs) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "vm"(inputs));
      return sums;
    }
    static Ints finish(Ints sums, Ints /*base*/) { return sums; }
  };

 private:
  template <class Vector>
  static __m512i raw(Vector vector) {
    return as<__m512i>(vector);
  }
  static __m128i piece(const void* from) { return load_vector<__m128i>(from); }
};

}  // namespace kernlet::cpu
