// GGUF's K types: 256 values in groups of 16 or 32, whose small integer scales share an f16. The comments give each
// field's size in bytes, in the block's order. core/cpu/quantize/k_search.cpp encodes them.
#pragma once

#include "core/formats/gguf_blocks.hpp"

namespace kernlet::gguf {

constexpr int kSuperBlock = 256;

template <class Type, int kBytes>
struct KFormat : BlockFormat<Type, kSuperBlock, kBytes> {
 protected:
  // Each 32 bytes hold two bits of four runs.
  static KL_PORTABLE Bytes32 bit_pairs_at(const u8* at, int index) {
    return KFormat::bytes_at(at + (index / 4 << 5)).fields(index % 4 * 2, 2);
  }
  static KL_PORTABLE float times(float unit, int count) { return rounded_product(unit, static_cast<float>(count)); }
};

// Nibbles of scale and minimum (16), codes (64), unit of the scales (2), unit of the minimums (2).
struct Q2K : KFormat<Q2K, 84> {
  static constexpr int kId = 21;
  static constexpr const char* kName = "q2_k";

  static KL_PORTABLE OffsetRun unpack(const u8* block, int index) {
    OffsetRun run{{bit_pairs_at(block + 16, index), {}}, {}};
    KL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int both = block[2 * index + half];
      run.scaled.scales[half] = times(half_at(block + 80), both & 15);
      run.offsets[half] = -times(half_at(block + 82), both >> 4);
    }
    return run;
  }
};

// Third bits (32), low two bits (64), the scales' low nibbles (8) and high two bits (4), their unit (2).
struct Q3K : KFormat<Q3K, 110> {
  static constexpr int kId = 22;
  static constexpr const char* kName = "q3_k";

  static KL_PORTABLE CentredRun<4> unpack(const u8* block, int index) {
    CentredRun<4> run{bit_pairs_at(block + 32, index).joined(bytes_at(block).fields(index, 1), 2), {}};
    KL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int group = 2 * index + half;
      const int low = (block[96 + group % 8] >> (group / 8 * 4)) & 15;
      const int high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
      run.scales[half] = times(half_at(block + 108), low + 16 * high - 32);
    }
    return run;
  }
};

// Q4_K and Q5_K: unit of the scales (2) and of the minimums (2), eight of each in six bits (12), Q5_K's fifth bits
// (32), nibbles (128).
template <int kBits>
struct WithMinimums : KFormat<WithMinimums<kBits>, 16 + 32 * kBits> {
  static constexpr int kId = 23 + kBits - 4;
  static constexpr const char* kName = kBits == 4 ? "q4_k" : "q5_k";
  static constexpr Encoder kEncoder = Encoder::kSearch;
  static constexpr int kNibblesAt = 16 + 32 * (kBits - 4);

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p21F; }

  static KL_PORTABLE OffsetRun unpack(const u8* block, int index) {
    using Self = WithMinimums;
    Bytes32 codes = Self::bytes_at(block + kNibblesAt + (index / 2 << 5)).fields(index % 2 * 4, 4);
    if constexpr (kBits == 5) codes = codes.joined(Self::bytes_at(block + 16).fields(index, 1), 4);
    // Runs 4 to 7 have their low nibbles in the third word, and their high bits above those of runs 0 to 3.
    const int first = block[4 + index % 4];
    const int second = block[8 + index % 4];
    const int third = block[12 + index % 4];
    const float scale = Self::times(Self::half_at(block), index < 4 ? first & 63 : (third & 15) | first >> 6 << 4);
    const float offset =
        -Self::times(Self::half_at(block + 2), index < 4 ? second & 63 : third >> 4 | second >> 6 << 4);
    return {{codes, {scale, scale}}, {offset, offset}};
  }
};

using Q4K = WithMinimums<4>;
using Q5K = WithMinimums<5>;

// Low nibbles (128), high two bits (64), signed scales (16), their unit (2).
struct Q6K : KFormat<Q6K, 210> {
  static constexpr int kId = 25;
  static constexpr const char* kName = "q6_k";
  static constexpr Encoder kEncoder = Encoder::kSearch;

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p27F; }

  static KL_PORTABLE CentredRun<32> unpack(const u8* block, int index) {
    const Bytes32 low = bytes_at(block + (index / 4 << 6) + (index % 2 << 5)).fields(index / 2 % 2 * 4, 4);
    const auto* scales = reinterpret_cast<const signed char*>(block + 192 + (index << 1));
    const float unit = half_at(block + 208);
    return {low.joined(bit_pairs_at(block + 128, index), 4), {times(unit, scales[0]), times(unit, scales[1])}};
  }
};

}  // namespace kernlet::gguf
