// GGUF's types of 32 evenly spaced values, whose scale d is the step between codes. The encoders give the bytes of
// llama.cpp's reference, except for a block of f16 values that the reference would decode to infinity.
#pragma once

#include "core/formats/gguf_blocks.hpp"

namespace kernlet::gguf {

// 1 / step, or 0 for a step that is zero, subnormal or NaN.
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
KL_PORTABLE void store_bytes(u16* to, const Packed<kBytes>& bytes) {
  KL_UNROLL
  for (int i = 0; i < kBytes / 2; ++i) *to++ = static_cast<u16>(bytes.words[i / 2] >> (i % 2 * 16));
}

// Q4_0 and Q5_0, where a value is d * (code - kZero), and Q4_1 and Q5_1, where it is d * code + m.
template <int kBits, bool kHasOffset, int kBytes>
struct Nibbles : BlockFormat<Nibbles<kBits, kHasOffset, kBytes>, kRunLength, kBytes> {
  static constexpr Encoder kEncoder = Encoder::kWholeBlock;
  static constexpr int kLargestCode = (1 << kBits) - 1;
  static constexpr int kZero = kHasOffset ? 0 : 1 << (kBits - 1);

  static constexpr int kDAt = 0;
  static constexpr int kMAt = kDAt + kF16Bytes;
  static constexpr int kHighAt = kMAt + (kHasOffset ? kF16Bytes : 0);      // The fifth bits: bit i is value i's.
  static constexpr int kCodesAt = kHighAt + (kBits - 4) * kRunLength / 8;  // The low nibbles.
  static_assert(kCodesAt + kRunNibbleBytes == kBytes, "the fields must fill the block");

  static KL_PORTABLE auto unpack(auto block, int /*index*/) {
    Bytes32 codes = Nibbles::nibbles_at(block + kCodesAt);
    if constexpr (kBits == 5) {
      const Packed<4> fifths{{Nibbles::u32_at(block + kHighAt)}};
      codes = codes.joined(fifths.spread<1>(), 4);
    }
    const float step = Nibbles::half_at(block + kDAt);
    if constexpr (kHasOffset) {
      const float offset = Nibbles::half_at(block + kMAt);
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

    Packed<kRunNibbleBytes> nibbles{};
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
    to[kDAt / 2] = (faulty ? F16::from(float_from_bits(kNanBits)) : stored).bits;
    if constexpr (kHasOffset) to[kMAt / 2] = F16::from(faulty ? 0.0F : lowest).bits;
    if constexpr (kBits == 5) store_bytes(to + kHighAt / 2, fifths);
    store_bytes(to + kCodesAt / 2, nibbles);
  }
};

struct Q40 : Nibbles<4, false, 18> {
  static constexpr int kId = 16;
  static constexpr const char* kName = "q4_0";
  static constexpr FileType kFileType{.name = "Q4_0", .number = 2, .mostly = 2};
};

struct Q41 : Nibbles<4, true, 20> {
  static constexpr int kId = 17;
  static constexpr const char* kName = "q4_1";
  static constexpr FileType kFileType{.name = "Q4_1", .number = 3, .mostly = 3};
};

struct Q50 : Nibbles<5, false, 22> {
  static constexpr int kId = 18;
  static constexpr const char* kName = "q5_0";
  static constexpr FileType kFileType{.name = "Q5_0", .number = 6, .mostly = 8};
};

struct Q51 : Nibbles<5, true, 24> {
  static constexpr int kId = 19;
  static constexpr const char* kName = "q5_1";
  static constexpr FileType kFileType{.name = "Q5_1", .number = 7, .mostly = 9};
};

// A value is d * code, and a code is a signed byte.
struct Q80 : BlockFormat<Q80, kRunLength, 34> {
  static constexpr int kId = 20;
  static constexpr const char* kName = "q8_0";
  static constexpr FileType kFileType{.name = "Q8_0", .number = 8, .mostly = 7};
  static constexpr Encoder kEncoder = Encoder::kWholeBlock;
  static constexpr float kLargestCode = 127;

  static constexpr int kDAt = 0;
  static constexpr int kCodesAt = kDAt + kF16Bytes;
  static_assert(kCodesAt + kRunLength == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE CentredRun<128> unpack(auto block, int /*index*/) {
    Bytes32 codes = bytes_at(block + kCodesAt);
    KL_UNROLL
    for (u32& word : codes.words) word ^= 128 * kEachByte;
    return {codes, {half_at(block + kDAt), half_at(block + kDAt)}};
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
    to[kDAt / 2] = (faulty ? F16::from(float_from_bits(kNanBits)) : stored_step(step, kLargestCode, 0, largest)).bits;
    store_bytes(to + kCodesAt / 2, codes);
  }
};

}  // namespace kernlet::gguf

namespace kernlet::recipe {
using q4_0 = gguf::Q40;
using q4_1 = gguf::Q41;
using q5_0 = gguf::Q50;
using q5_1 = gguf::Q51;
using q8_0 = gguf::Q80;
}  // namespace kernlet::recipe
