// The vector layer on NEON. It has the types of scalar.hpp, which describes the members.
#pragma once

#include <arm_neon.h>

#include "core/cpu/vector/scalar.hpp"

namespace kernlet::cpu {

struct NeonVectors : ScalarVectors {
  static constexpr int kRegisters = 32;
  using Table = uint8x16x4_t;

  static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
  static float sum(Floats v) { return vaddvq_f32(v); }
  static double sum(Doubles v) { return vaddvq_f64(v); }

  static Ints load_bytes(const u8* from) {
    return as<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<u32>(from))))));
  }
  static Words load_shorts(const u16* from) { return vmovl_u16(vld1_u16(from)); }
  static void store_shorts(u16* to, Words words) { vst1_u16(to, vmovn_u32(words)); }

  static Floats load_halves(const u16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
  static void store_halves(u16* to, Floats values) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values))); }

  static Table table_of(const float* sixteen) { return load_vector<Table>(sixteen); }
  // The instruction looks up bytes, so a code becomes the places of its level's four.
  static Floats look_up(const Table& table, Ints codes) {
    return as<Floats>(vqtbl4q_u8(table, as<uint8x16_t>((codes & 15) * 0x04040404 + 0x03020100)));
  }

  template <int kStride, int kRepeats = 1>
  static Floats spread_halves(const u8* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(load<u16>(from))));
  }

  static constexpr int kByteZero = 0;
  template <int kBits>
  struct Products {
    static Ints start(Ints base) { return base; }
    static Ints finish(Ints sums, Ints /*base*/) { return sums; }
    static Ints add(Ints sums, Ints codes, Ints inputs) {
      const auto a = as<int8x16_t>(codes);
      const auto b = as<int8x16_t>(inputs);
      return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    }
  };
};

// With the dot product of Armv8.2. As assembly, it needs no flag that would let the compiler use more.
struct NeonDotVectors : NeonVectors {
  template <int kBits>
  struct Products : NeonVectors::Products<kBits> {
    static Ints add(Ints sums, Ints codes, Ints inputs) {
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(inputs));
      return sums;
    }
  };
};

}  // namespace kernlet::cpu
