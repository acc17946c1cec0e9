// The vector layer in plain C++. Each instruction set has a struct with these members, and a kernel's body is a
// template over it. Arithmetic, comparisons and shifts are the compiler's own operators on the vector types.
//
// A piece is 16 bytes of a vector.
#pragma once

#include "core/cpu/compress/groups.hpp"
#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

struct ScalarVectors {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));
  using Ints = int __attribute__((vector_size(16)));
  using Words = u32 __attribute__((vector_size(16)));
  using Table = Levels;
  using Groups = PlainGroups;

  // a * b + c, fused or not.
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
  static float sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
  static double sum(Doubles v) { return v[0] + v[1]; }

  static Ints load_bytes(const u8* from) { return Ints{from[0], from[1], from[2], from[3]}; }
  static Words load_shorts(const u16* from) { return Words{from[0], from[1], from[2], from[3]}; }
  static void store_shorts(u16* to, Words words) {
    for (int i = 0; i < kLanes; ++i) to[i] = static_cast<u16>(words[i]);
  }

  static Floats load_halves(const u16* from) {
    return Floats{F16{from[0]}.widen(), F16{from[1]}.widen(), F16{from[2]}.widen(), F16{from[3]}.widen()};
  }
  static void store_halves(u16* to, Floats values) {
    for (int i = 0; i < kLanes; ++i) to[i] = F16::from(values[i]).bits;
  }

  // Loads the first words. The other lanes are zeros, and their memory is not touched.
  static Words load_first_words(const void* from, int count) {
    Words words{};
    for (int i = 0; i < count; ++i) words[i] = load_vector<u32>(static_cast<const u8*>(from) + sizeof(u32) * i);
    return words;
  }

  // A layer may also have `mask_of`, which gives a bit for each lane of a comparison, and with it `expand` and
  // `compress`. They move the first lanes to those of a mask, and back. The other lanes get any value.

  static Table table_of(const float* sixteen) { return load_vector<Levels>(sixteen); }
  // Looks up each lane's lowest four bits in a table.
  static Floats look_up(const Table& table, Ints codes) { return gather(table.of, codes & 15); }
  static Floats gather(const float* from, Ints at) {
    return Floats{from[at[0]], from[at[1]], from[at[2]], from[at[3]]};
  }

  // Lane i gets from[i >> shift], for a shift of at least 2. A whole vector may be read.
  static Floats spread(const float* from, int /*shift*/) { return splat<Floats>(*from); }

  // Piece i is from `from + i / kRepeats * kStride`. Nothing past the last is read.
  template <int kStride, int kRepeats = 1>
  static Ints load_pieces(const u8* from) {
    return load_vector<Ints>(from);
  }
  // The same for an f16 that fills its piece. A stride may be read for each piece, and at least 16 bytes.
  template <int kStride, int kRepeats = 1>
  static Floats spread_halves(const u8* from) {
    return splat<Floats>(F16{load<u16>(from)}.widen());
  }

  // The others also have Products<kBits>: sums of products of bytes, four to a lane. After `start(base)` and up to 8
  // calls of `add(sums, codes, inputs)`, `finish(sums, base)` gives the base plus the products. The inputs are from
  // -127 to 127. The codes are of 4 bits, or of 8: a signed byte plus kByteZero.
};

}  // namespace kernlet::cpu
