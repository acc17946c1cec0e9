// A vector layer as the lanes that core/formats/compressed/brick_model.hpp asks for, and the moves between lanes.
#pragma once

#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V>
struct BrickLanes {
  using Ints = typename V::Ints;
  using Words = typename V::Words;
  using Floats = typename V::Floats;
  static constexpr int kCount = V::kLanes;
  static constexpr bool kHasMasks = requires { V::mask_of(Ints{}); };

  static Words words(int number) { return splat<Words>(static_cast<u32>(number)); }
  static Floats floats(float number) { return splat<Floats>(number); }
  static Ints as_ints(Words from) { return as<Ints>(from); }
  static Words as_words(Ints from) { return as<Words>(from); }
  static Words bits(Floats from) { return as<Words>(from); }
  static Floats converted(Ints from) { return __builtin_convertvector(from, Floats); }
  static Ints truncated(Floats from) { return __builtin_convertvector(from, Ints); }
  static Ints whole_eighths(Floats from) { return truncated(from * 8); }

  static Floats product(Floats a, Floats b) { return a * b; }
  static Floats quotient(Floats a, Floats b) { return a / b; }
  static Floats magnitude(Floats from) { return as<Floats>(bits(from) & 0x7FFFFFFF); }
  // Magnitudes sort as their bits do, and integers compare sooner.
  static Floats magnitude_up_to(Floats from, float most) {
    return as<Floats>(lesser(as<Ints>(magnitude(from)), as<Ints>(floats(most))));
  }
  static Floats clamp(Floats from, float most) {
    if constexpr (requires { V::clamp(from, most); }) return V::clamp(from, most);
    return greater(lesser(from, floats(most)), floats(-most));
  }
  static Floats fused(Floats a, Floats b, Floats c) {
    if constexpr (kCount > 4) return V::multiply_add(a, b, c);
    return fuse_each(a, b, c);
  }
  template <class Vector>
  static Vector lesser(Vector a, Vector b) {
    return a < b ? a : b;
  }
  template <class Vector>
  static Vector greater(Vector a, Vector b) {
    return a > b ? a : b;
  }

  static Ints indices() {
    Ints all{};
    for (int i = 0; i < kCount; ++i) all[i] = i;
    return all;
  }

  // Each lane gets the one before it, and the first gets the last of `earlier`.
  template <class Vector>
  static Vector shifted(Vector earlier, Vector own) {
    return shifted(earlier, own, std::make_integer_sequence<int, kCount>());
  }

  static u32 mask_of(Ints comparison) {
    if constexpr (kHasMasks) return V::mask_of(comparison);
    u32 mask = 0;
    for (int i = 0; i < kCount; ++i) mask |= comparison[i] & 1 << i;
    return mask;
  }

  // mask_of(a < b), which the compiler would move through a vector.
  static u32 mask_below(Words a, Words b) {
    if constexpr (requires { V::mask_below(a, b); }) return V::mask_below(a, b);
    return mask_of(a < b);
  }

  // The lanes of the mask get the next halfwords in order, and the others any. A whole vector of them is read.
  static Words expand(const u16* from, u32 mask) {
    if constexpr (kHasMasks) return V::expand(V::load_shorts(from), mask);
    Words all{};
    for (int i = 0; i < kCount; from += mask >> i++ & 1) all[i] = *from;
    return all;
  }

  // The reverse, for lanes below 2^16.
  static void compress(Words all, u32 mask, u16* to) {
    if constexpr (kHasMasks) return V::store_shorts(to, V::compress(all, mask));
    for (int i = 0; i < kCount; to += mask >> i++ & 1) *to = static_cast<u16>(all[i]);
  }

  static Words look_up(const u32* table, Words at) {
    return bits(V::gather(reinterpret_cast<const float*>(table), as_ints(at)));
  }

  // Transposes rows of 32.
  [[gnu::noinline]] static void transpose(const int* from, i64 from_pitch, int* to, i64 to_pitch, int rows = 32) {
    using Four = int __attribute__((vector_size(16)));
    for (i64 row = 0; row < rows; row += 4) {
      for (i64 column = 0; column < 32; column += 4) {
        Four in[4];
        KL_EACH for (i64 i = 0; i < 4; ++i) in[i] = load_vector<Four>(from + (row + i) * from_pitch + column);
        const Four pairs[] = {KL_SHUFFLE(in[0], in[1], 0, 4, 1, 5), KL_SHUFFLE(in[2], in[3], 0, 4, 1, 5),
                              KL_SHUFFLE(in[0], in[1], 2, 6, 3, 7), KL_SHUFFLE(in[2], in[3], 2, 6, 3, 7)};
        KL_EACH for (i64 i = 0; i < 4; i += 2) {
          store_vector(to + (column + i) * to_pitch + row, KL_SHUFFLE(pairs[i], pairs[i + 1], 0, 1, 4, 5));
          store_vector(to + (column + i + 1) * to_pitch + row, KL_SHUFFLE(pairs[i], pairs[i + 1], 2, 3, 6, 7));
        }
      }
    }
  }

 private:
#ifndef __FP_FAST_FMAF
  [[gnu::noinline]]  // Each is a call.
#endif
  static Floats
  fuse_each(Floats a, Floats b, Floats c) {
    for (int i = 0; i < kCount; ++i) c[i] = fused_multiply_add(a[i], b[i], c[i]);
    return c;
  }

  template <class Vector, int... kLane>
  static Vector shifted(Vector earlier, Vector own, std::integer_sequence<int, kLane...> /*lanes*/) {
    return as<Vector>(KL_SHUFFLE(as<Ints>(earlier), as<Ints>(own), (kCount - 1 + kLane)...));
  }
};

}  // namespace kernlet::cpu
