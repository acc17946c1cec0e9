// GGUF's types whose nibbles index a table.
#pragma once

#include "core/formats/gguf_k.hpp"
#include "core/formats/minifloat.hpp"

namespace kernlet::gguf {

// ggml's table for IQ4_NL and IQ4_XS.
KL_PORTABLE constexpr Levels iq4_levels() {
  return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// A value is d * level[code].
struct Iq4Nl : BlockFormat<Iq4Nl, kRunLength, 18> {
  static constexpr int kId = 26;
  static constexpr const char* kName = "iq4_nl";
  static constexpr FileType kFileType{.name = "IQ4_NL", .number = 20, .mostly = 25};
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kTableSize = 16;

  static constexpr int kDAt = 0;
  static constexpr int kCodesAt = kDAt + kF16Bytes;
  static_assert(kCodesAt + kRunNibbleBytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p22F; }

  static KL_PORTABLE constexpr Levels integer_levels() { return iq4_levels(); }
  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return iq4_levels().pick(code); }
  static KL_PORTABLE TableRun<kHalfRun> unpack(auto block, int /*index*/) {
    return {packed_at<kRunNibbleBytes>(block + kCodesAt), {half_at(block + kDAt), half_at(block + kDAt)}};
  }
};

// A value is d * (scale - 32) * level[code]. A sub-block is a run, and its scale has six bits.
struct Iq4Xs : KFormat<Iq4Xs, 136> {
  static constexpr int kId = 27;
  static constexpr const char* kName = "iq4_xs";
  static constexpr FileType kFileType{.name = "IQ4_XS", .number = 23, .mostly = 30};
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kTableSize = 16;

  static constexpr int kDAt = 0;
  static constexpr int kScalesHighAt = kDAt + kF16Bytes;  // The scales' high two bits.
  static constexpr int kScalesLowAt = kScalesHighAt + 2;  // Their low nibbles.
  static constexpr int kCodesAt = kScalesLowAt + 4;       // The nibbles of each run in turn.
  static_assert(kCodesAt + plane_bytes(4) == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p27F; }

  static KL_PORTABLE constexpr Levels integer_levels() { return iq4_levels(); }
  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return iq4_levels().pick(code); }
  static KL_PORTABLE TableRun<kHalfRun> unpack(auto block, int index) {
    const int low = (block[kScalesLowAt + index / 2] >> (index % 2 * 4)) & 15;
    const int high = (block[kScalesHighAt + index / 4] >> (index % 4 * 2)) & 3;
    const float scale = times(half_at(block + kDAt), low + 16 * high - 32);
    return {packed_at<kRunNibbleBytes>(block + kCodesAt + (index << 4)), {scale, scale}};
  }
};

// MXFP4 as ggml decodes it: code 8 is +0 and the exponent 255 is a number, unlike in the standard. The levels here are
// twice E2M1's, so a value is level[code] * 2^(exponent - 128).
struct Mxfp4 : BlockFormat<Mxfp4, kRunLength, 17> {
  static constexpr int kId = 28;
  static constexpr const char* kName = "mxfp4_gguf";
  static constexpr FileType kFileType{.name = "MXFP4", .number = 39};
  static constexpr int kTableSize = 16;

  static constexpr int kExponentAt = 0;
  static constexpr int kCodesAt = kExponentAt + 1;
  static_assert(kCodesAt + kRunNibbleBytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE constexpr Levels integer_levels() { return doubled_e2m1(); }
  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return doubled_e2m1().pick(code); }
  static KL_PORTABLE TableRun<kHalfRun> unpack(auto block, int /*index*/) {
    const u32 exponent = block[kExponentAt];
    constexpr u32 kLowestScale = 0x00200000;  // The bits of 2^-128. The two lowest scales are subnormal.
    const float scale = float_from_bits(exponent < 2 ? kLowestScale << exponent : (exponent - 1) << 23);
    return {packed_at<kRunNibbleBytes>(block + kCodesAt), {scale, scale}};
  }
};

// NVFP4 as ggml decodes it, without a global scale. A value is level[code] * scale / 2, in sub-blocks of 16.
struct Nvfp4 : BlockFormat<Nvfp4, 2 * kRunLength, 36> {
  static constexpr int kId = 40;
  static constexpr const char* kName = "nvfp4_gguf";
  static constexpr FileType kFileType{.name = "NVFP4", .number = 40};
  static constexpr int kSubBlock = kHalfRun;
  static constexpr int kTableSize = 16;

  static constexpr int kScalesAt = 0;             // An E4M3 for each sub-block. Its sign is ignored, and 0x7F is 0.
  static constexpr int kCodesAt = kScalesAt + 4;  // Eight bytes for each sub-block, low nibbles first.
  static_assert(kCodesAt + 2 * kRunNibbleBytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE constexpr Levels integer_levels() { return doubled_e2m1(); }
  static KL_PORTABLE float level(const Weights& /*w*/, u32 code) { return doubled_e2m1().pick(code); }
  static KL_PORTABLE TableRun<kHalfRun / 2> unpack(auto block, int index) {
    const auto scale = [&](int half) {
      const u32 code = block[kScalesAt + 2 * index + half];
      return code == 0x7F ? 0.0F : e4m3_magnitude(code) / 2;
    };
    return {packed_at<kRunNibbleBytes>(block + kCodesAt + (index << 4)), {scale(0), scale(1)}};
  }
};

}  // namespace kernlet::gguf

namespace kernlet::recipe {
using iq4_nl = gguf::Iq4Nl;
using iq4_xs = gguf::Iq4Xs;
using mxfp4_gguf = gguf::Mxfp4;
using nvfp4_gguf = gguf::Nvfp4;
}  // namespace kernlet::recipe
