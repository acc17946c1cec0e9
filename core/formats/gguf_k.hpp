// GGUF's K-quants. A super-block holds 256 values in sub-blocks of 16 or 32. Each sub-block has a small integer scale,
// which the f16 super-block scale d multiplies, and some have a minimum, which dmin multiplies.
#pragma once

#include "core/formats/gguf_blocks.hpp"

namespace kernlet::gguf {

constexpr int kSuperBlock = 256;
constexpr int kSuperBlockRuns = kSuperBlock / kRunLength;

// The bytes of a field that has `bits` for each value of a super-block.
KL_PORTABLE constexpr int plane_bytes(int bits) { return kSuperBlock * bits / 8; }

template <class Type, int kBytes>
struct KFormat : BlockFormat<Type, kSuperBlock, kBytes> {
 protected:
  // Run `index` of a field of two bits a value, where each 32 bytes hold four runs.
  static KL_PORTABLE Bytes32 bit_pairs_at(auto at, int index) {
    return KFormat::bytes_at(at + (index / 4 << 5)).fields(index % 4 * 2, 2);
  }
  static KL_PORTABLE float times(float d, int scale) { return rounded_product(d, static_cast<float>(scale)); }
};

// A value is d * scale * code - dmin * minimum, in sub-blocks of 16.
struct Q2K : KFormat<Q2K, 84> {
  static constexpr int kId = 21;
  static constexpr const char* kName = "q2_k";
  static constexpr FileType kFileType{.name = "Q2_K", .number = 10, .mostly = 10};
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kSubBlock = kHalfRun;
  static constexpr int kLargestCode = 3;

  static constexpr int kScalesAt = 0;  // A byte for each sub-block: the scale's nibble, and above it the minimum's.
  static constexpr int kCodesAt = kScalesAt + 16;
  static constexpr int kDAt = kCodesAt + plane_bytes(2);
  static constexpr int kDminAt = kDAt + kF16Bytes;
  static_assert(kDminAt + kF16Bytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p19F; }

  static KL_PORTABLE OffsetRun unpack(auto block, int index) {
    OffsetRun run{{bit_pairs_at(block + kCodesAt, index), {}}, {}};
    KL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int both = block[kScalesAt + 2 * index + half];
      run.scaled.scales[half] = times(half_at(block + kDAt), both & 15);
      run.offsets[half] = -times(half_at(block + kDminAt), both >> 4);
    }
    return run;
  }
};

// A value is d * (scale - 32) * (code - 4), in sub-blocks of 16. A scale has six bits.
struct Q3K : KFormat<Q3K, 110> {
  static constexpr int kId = 22;
  static constexpr const char* kName = "q3_k";
  static constexpr FileType kFileType{.name = "Q3_K", .number = 11, .mostly = 11};
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kSubBlock = kHalfRun;

  static constexpr int kHighAt = 0;                             // The codes' third bits.
  static constexpr int kLowAt = kHighAt + plane_bytes(1);       // Their low two bits.
  static constexpr int kScalesLowAt = kLowAt + plane_bytes(2);  // The scales' low nibbles.
  static constexpr int kScalesHighAt = kScalesLowAt + 8;        // Their high two bits.
  static constexpr int kDAt = kScalesHighAt + 4;
  static_assert(kDAt + kF16Bytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p22F; }

  static KL_PORTABLE CentredRun<4> unpack(auto block, int index) {
    CentredRun<4> run{bit_pairs_at(block + kLowAt, index).joined(bytes_at(block + kHighAt).fields(index, 1), 2), {}};
    KL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int sub_block = 2 * index + half;
      const int low = (block[kScalesLowAt + sub_block % 8] >> (sub_block / 8 * 4)) & 15;
      const int high = (block[kScalesHighAt + sub_block % 4] >> (sub_block / 4 * 2)) & 3;
      run.scales[half] = times(half_at(block + kDAt), low + 16 * high - 32);
    }
    return run;
  }
};

// Q4_K and Q5_K. A value is d * scale * code - dmin * minimum, and a sub-block is a run.
template <int kBits, int kBytes>
struct WithMinimums : KFormat<WithMinimums<kBits, kBytes>, kBytes> {
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kLargestCode = (1 << kBits) - 1;

  static constexpr int kDAt = 0;
  static constexpr int kDminAt = kDAt + kF16Bytes;
  // The low six bits of these bytes are the scales and the minimums of runs 0 to 3. The two bits above them are the
  // high bits of runs 4 to 7.
  static constexpr int kScalesAt = kDminAt + kF16Bytes;
  static constexpr int kMinimumsAt = kScalesAt + 4;
  // A byte for each of runs 4 to 7: the scale's low nibble, and above it the minimum's.
  static constexpr int kLateNibblesAt = kMinimumsAt + 4;
  static constexpr int kHighAt = kLateNibblesAt + 4;  // Q5_K's fifth bits: bit r of byte i is value i of run r.
  // The codes' low nibbles. Each 32 bytes hold an even run in their low halves, and the next run in their high ones.
  static constexpr int kLowAt = kHighAt + plane_bytes(kBits - 4);
  static_assert(kLowAt + plane_bytes(4) == kBytes, "the fields must fill the block");

  // Vector code loads all the scales at once, as four words: d and dmin, scales, minimums, late nibbles.
  static constexpr int kHeaderAt = kDAt;
  static_assert(kHighAt - kHeaderAt == 16, "the header must be one vector");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p21F; }

  static KL_PORTABLE OffsetRun unpack(auto block, int index) {
    using Self = WithMinimums;
    Bytes32 codes = Self::bytes_at(block + kLowAt + (index / 2 << 5)).fields(index % 2 * 4, 4);
    if constexpr (kBits == 5) codes = codes.joined(Self::bytes_at(block + kHighAt).fields(index, 1), 4);
    const float scale = Self::times(Self::half_at(block + kDAt), scale_of(block, index));
    const float offset = -Self::times(Self::half_at(block + kDminAt), minimum_of(block, index));
    return {{codes, {scale, scale}}, {offset, offset}};
  }

  static KL_PORTABLE int scale_of(auto block, int run) {
    const int early = block[kScalesAt + run % 4];
    const int late = block[kLateNibblesAt + run % 4];
    return run < 4 ? early & 63 : (late & 15) | early >> 6 << 4;
  }
  static KL_PORTABLE int minimum_of(auto block, int run) {
    const int early = block[kMinimumsAt + run % 4];
    const int late = block[kLateNibblesAt + run % 4];
    return run < 4 ? early & 63 : late >> 4 | early >> 6 << 4;
  }
  // The block must start as zeros.
  static KL_PORTABLE void put_scale(u8* block, int run, int scale, int minimum) {
    const bool is_late = run >= 4;
    block[kScalesAt + run % 4] |= is_late ? scale >> 4 << 6 : scale;
    block[kMinimumsAt + run % 4] |= is_late ? minimum >> 4 << 6 : minimum;
    if (is_late) block[kLateNibblesAt + run % 4] = (scale & 15) | (minimum & 15) << 4;
  }
};

struct Q4K : WithMinimums<4, 144> {
  static constexpr int kId = 23;
  static constexpr const char* kName = "q4_k";
  static constexpr FileType kFileType{.name = "Q4_K", .number = 12, .mostly = 14};
};

struct Q5K : WithMinimums<5, 176> {
  static constexpr int kId = 24;
  static constexpr const char* kName = "q5_k";
  static constexpr FileType kFileType{.name = "Q5_K", .number = 13, .mostly = 16};
};

// A value is d * scale * (code - kZero), in sub-blocks of 16.
struct Q6K : KFormat<Q6K, 210> {
  static constexpr int kId = 25;
  static constexpr const char* kName = "q6_k";
  static constexpr FileType kFileType{.name = "Q6_K", .number = 14, .mostly = 18};
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kSubBlock = kHalfRun;
  static constexpr int kZero = 32;

  // The codes' low nibbles. Each 64 bytes hold two runs in their low halves, and the next two in their high ones.
  static constexpr int kLowAt = 0;
  static constexpr int kHighAt = kLowAt + plane_bytes(4);     // The codes' high two bits.
  static constexpr int kScalesAt = kHighAt + plane_bytes(2);  // A signed byte for each sub-block.
  static constexpr int kDAt = kScalesAt + kSuperBlock / kSubBlock;
  static_assert(kDAt + kF16Bytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p27F; }

  static KL_PORTABLE CentredRun<kZero> unpack(auto block, int index) {
    const Bytes32 low = bytes_at(block + kLowAt + (index / 4 << 6) + (index % 2 << 5)).fields(index / 2 % 2 * 4, 4);
    const auto* scales = reinterpret_cast<const signed char*>(&block[kScalesAt + (index << 1)]);
    const float d = half_at(block + kDAt);
    return {low.joined(bit_pairs_at(block + kHighAt, index), 4), {times(d, scales[0]), times(d, scales[1])}};
  }
};

}  // namespace kernlet::gguf

namespace kernlet::recipe {
using q2_k = gguf::Q2K;
using q3_k = gguf::Q3K;
using q4_k = gguf::Q4K;
using q5_k = gguf::Q5K;
using q6_k = gguf::Q6K;
}  // namespace kernlet::recipe
