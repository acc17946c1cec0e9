// GGUF's types whose nibbles index a table.
#pragma once

#include "core/formats/gguf_k.hpp"

namespace kernlet::gguf {

KL_PORTABLE float iq4_level(u32 code) {
  return Levels{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}}.pick(code);
}

// An f16 scale and nibbles.
struct Iq4Nl : BlockFormat<Iq4Nl, kRunLength, 18> {
  static constexpr int kId = 26;
  static constexpr const char* kName = "iq4_nl";
  static constexpr int kTableSize = 16;

  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return iq4_level(code); }
  static KL_PORTABLE TableRun unpack(const u8* block, int /*index*/) { return {nibbles_at(block + 2), half_at(block)}; }
};

// Unit of the scales (2 bytes), their high two bits (2) and low nibbles (4), and each run's nibbles (128).
struct Iq4Xs : KFormat<Iq4Xs, 136> {
  static constexpr int kId = 27;
  static constexpr const char* kName = "iq4_xs";
  static constexpr int kTableSize = 16;

  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return iq4_level(code); }
  static KL_PORTABLE TableRun unpack(const u8* block, int index) {
    const int low = (block[4 + index / 2] >> (index % 2 * 4)) & 15;
    const int high = (block[2 + index / 4] >> (index % 4 * 2)) & 3;
    return {nibbles_at(block + 8 + (index << 4)), times(half_at(block), low + 16 * high - 32)};
  }
};

// A byte e and nibbles. Unlike the standard's, code 8 is +0 and e = 255 is a number, so a value is twice its level
// times 2^(e - 128).
struct Mxfp4 : BlockFormat<Mxfp4, kRunLength, 17> {
  static constexpr int kId = 28;
  static constexpr const char* kName = "mxfp4_gguf";
  static constexpr int kTableSize = 16;

  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) {
    return Levels{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}}.pick(code);
  }
  static KL_PORTABLE TableRun unpack(const u8* block, int /*index*/) {
    const u32 exponent = block[0];
    return {nibbles_at(block + 1), float_from_bits(exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23)};
  }
};

}  // namespace kernlet::gguf
