// GGUF's evenly spaced types of 32 values. Their encoders give the bytes of llama.cpp's reference, except for a block
// of f16 values that it would decode to infinity.
#pragma once

#include "core/formats/gguf_blocks.hpp"

namespace kernlet::gguf {

// 0 for a step that is zero, subnormal or NaN.
KL_PORTABLE float inverse_of_step(float step) {
  return scale_of_block(magnitude_bits(step)) > 0 ? rounded_reciprocal(step) : 0.0F;
}

// The stored step of a block from `lowest` to `highest`. Rounding it up must not take the top code out of f16.
KL_PORTABLE F16 stored_step(float step, float steps, float lowest, float highest) {
  F16 stored = F16::from(step);
  const float offset = F16::from(lowest).widen();
  while (outgrows_half(highest, rounded_sum(rounded_product(stored.widen(), steps), offset))) --stored.bits;
  return stored;
}

// Writes bytes two at a time, which is all the alignment that a block has.
template <int kBytes>
KL_PORTABLE u16* append(u16* to, const Packed<kBytes>& bytes) {
  KL_UNROLL
  for (int i = 0; i < kBytes / 2; ++i) *to++ = static_cast<u16>(bytes.words[i / 2] >> (i % 2 * 16));
  return to;
}

// Q4_0, Q4_1, Q5_0 and Q5_1: an f16 step, an f16 offset for the _1 types, 32 fifth bits for the Q5 types, and nibbles.
template <int kBits, bool kHasOffset>
struct Nibbles : BlockFormat<Nibbles<kBits, kHasOffset>, kRunLength, (kHasOffset ? 4 : 2) + 4 * kBits> {
  static constexpr int kId = 16 + 2 * (kBits - 4) + (kHasOffset ? 1 : 0);
  static constexpr const char* kName = kBits == 4 ? (kHasOffset ? "q4_1" : "q4_0") : (kHasOffset ? "q5_1" : "q5_0");
  static constexpr Encoder kEncoder = Encoder::kWholeBlock;
  static constexpr int kLargestCode = (1 << kBits) - 1;
  static constexpr int kZero = kHasOffset ? 0 : 1 << (kBits - 1);

  static KL_PORTABLE auto unpack(const u8* block, int /*index*/) {
    const u8* bits = block + (kHasOffset ? 4 : 2);
    Bytes32 codes = Nibbles::nibbles_at(bits + (kBits == 5 ? 4 : 0));
    if constexpr (kBits == 5) {
      const auto fifths = Packed<4>::load<2>(bits);
      KL_UNROLL
      for (int i = 0; i < Bytes32::kWords; ++i) {
        codes.words[i] |= ((fifths.nibble(i) * 0x00204081U) & kEachByte) << 4;  // Bit j goes to byte j.
      }
    }
    const float step = Nibbles::half_at(block);
    if constexpr (kHasOffset) {
      const float offset = Nibbles::half_at(block + 2);
      return OffsetRun{{codes, {step, step}}, {offset, offset}};
    } else {
      return CentredRun<kZero>{codes, {step, step}};
    }
  }

  static KL_PORTABLE float limit(const Weights& /*w*/) { return kLargestHalf * (kHasOffset ? 1 : kZero); }

  // Code 0 is the lowest value, or without an offset the first of the largest magnitude.
  static KL_PORTABLE void encode_block(const RunValues& values, bool faulty, u8* block) {
    float lowest = kHasOffset ? values[0] : 0.0F;
    float highest = lowest;
    KL_UNROLL
    for (const float value : values) {
      if constexpr (kHasOffset) {
        lowest = lesser(lowest, value);
        highest = greater(highest, value);
      } else {
        lowest = magnitude_bits(value) > magnitude_bits(lowest) ? value : lowest;
      }
    }
    const float step =
        kHasOffset ? rounded_quotient(rounded_sum(highest, -lowest), kLargestCode) : rounded_quotient(lowest, -kZero);
    const float inverse = inverse_of_step(step);

    Packed<16> nibbles{};
    Packed<4> fifths{};
    if (!faulty) {
      KL_UNROLL
      for (int i = 0; i < kRunLength; ++i) {
        const float steps = rounded_product(kHasOffset ? rounded_sum(values[i], -lowest) : values[i], inverse);
        const u32 code = lesser(static_cast<int>(rounded_sum(steps, kZero + 0.5F)), +kLargestCode);
        nibbles.put(i % 16, i / 16 * 4, code & 15);
        fifths.put(0, i, code >> 4);
      }
    }
    auto* to = reinterpret_cast<u16*>(block);
    const F16 stored = kHasOffset && !faulty ? stored_step(step, kLargestCode, lowest, highest) : F16::from(step);
    *to++ = (faulty ? F16::from(float_from_bits(kNanBits)) : stored).bits;
    if constexpr (kHasOffset) *to++ = F16::from(faulty ? 0.0F : lowest).bits;
    if constexpr (kBits == 5) to = append(to, fifths);
    append(to, nibbles);
  }
};

using Q40 = Nibbles<4, false>;
using Q41 = Nibbles<4, true>;
using Q50 = Nibbles<5, false>;
using Q51 = Nibbles<5, true>;

// An f16 step and signed bytes.
struct Q80 : BlockFormat<Q80, kRunLength, 34> {
  static constexpr int kId = 20;
  static constexpr const char* kName = "q8_0";
  static constexpr Encoder kEncoder = Encoder::kWholeBlock;
  static constexpr float kLargestCode = 127;

  static KL_PORTABLE CentredRun<128> unpack(const u8* block, int /*index*/) {
    Bytes32 codes = bytes_at(block + 2);
    KL_UNROLL
    for (u32& word : codes.words) word ^= 128 * kEachByte;
    return {codes, {half_at(block), half_at(block)}};
  }

  static KL_PORTABLE float limit(const Weights& /*w*/) { return kLargestHalf * kLargestCode; }

  static KL_PORTABLE void encode_block(const RunValues& values, bool faulty, u8* block) {
    const float largest = float_from_bits(Extremes::of(values).largest());
    const float step = rounded_quotient(largest, kLargestCode);
    const float inverse = inverse_of_step(step);
    Bytes32 codes{};
    if (!faulty) {
      KL_UNROLL
      for (int i = 0; i < kRunLength; ++i) {
        // Adding the float just below one half, and truncating, rounds ties away from zero.
        const float steps = rounded_product(values[i], inverse);
        const float half = float_from_bits((bits_of(steps) & 0x80000000U) | bits_of(0x1.fffffep-2F));
        codes.put(i, 0, static_cast<int>(rounded_sum(steps, half)) & 255);
      }
    }
    auto* to = reinterpret_cast<u16*>(block);
    *to = (faulty ? F16::from(float_from_bits(kNanBits)) : stored_step(step, kLargestCode, 0, largest)).bits;
    append(to + 1, codes);
  }
};

}  // namespace kernlet::gguf
