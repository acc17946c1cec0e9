// GGUF's IQ1, IQ2 and IQ3 types. An index names a point of a grid, which gives eight values, or four in IQ3. A run has
// four octets of values. In IQ2 and IQ3 the grid holds magnitudes, and bit i of an octet's signs negates its value i.
#pragma once

#include "core/formats/gguf_grids.hpp"
#include "core/formats/gguf_k.hpp"

namespace kernlet::gguf {

constexpr int kRunOctets = kRunLength / 8;
constexpr int kSuperBlockOctets = kSuperBlock / 8;

template <class Type, int kBytes>
struct GridFormat : KFormat<Type, kBytes> {
 protected:
  using SignedRun = CentredRun<kGridZero>;

  // The eighth sign makes the number of negative values even.
  static KL_PORTABLE u32 with_parity(u32 seven) { return seven | parity_of(seven) << 7; }

  // `point` has a byte for each value: kGridZero plus its magnitude. Inverting that and adding 1 negates it.
  static KL_PORTABLE void put_octet(SignedRun& run, int octet, u64 point, u32 signs) {
    KL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 negative = spread_fields<1>(signs >> (4 * half) & 15);
      run.codes.words[2 * octet + half] = (static_cast<u32>(point >> (32 * half)) ^ negative * 255) + negative;
    }
  }

  // d * (2 * scale + 1) / divisor, which is exact.
  static KL_PORTABLE float odd_multiple(float d, u32 scale, float divisor) {
    return GridFormat::times(d, static_cast<int>(2 * scale + 1)) / divisor;
  }
  static KL_PORTABLE SignedRun with_scales(float d, u32 first, u32 second, float divisor) {
    return {{}, {odd_multiple(d, first, divisor), odd_multiple(d, second, divisor)}};
  }
};

// A value is d * (2 * scale + 1) / 8 * magnitude * sign, here and in the other IQ2 types.
struct Iq2Xxs : GridFormat<Iq2Xxs, 66> {
  static constexpr int kId = 31;
  static constexpr const char* kName = "iq2_xxs";
  static constexpr FileType kFileType{.name = "IQ2_XXS", .number = 16};

  static constexpr int kDAt = 0;
  // Two words for each run: a byte of index for each octet, and then seven signs for each, below the scale's nibble.
  static constexpr int kRunsAt = kDAt + kF16Bytes;
  static_assert(kRunsAt + 8 * kSuperBlockRuns == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<8> fields = packed_at<8>(block + (kRunsAt + 8 * index));
    SignedRun run = with_scales(half_at(block + kDAt), fields.nibble(15), fields.nibble(15), 8);
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i)
      put_octet(run, i, point_of<Iq2XxsGrid>(fields.byte(i)), with_parity(fields.bits(32 + 7 * i, 7)));
    return run;
  }
};

struct Iq2Xs : GridFormat<Iq2Xs, 74> {
  static constexpr int kId = 32;
  static constexpr const char* kName = "iq2_xs";
  static constexpr FileType kFileType{.name = "IQ2_XS", .number = 17};
  static constexpr int kSubBlock = kHalfRun;

  static constexpr int kDAt = 0;
  static constexpr int kOctetsAt = kDAt + kF16Bytes;  // For each, nine bits of index below seven signs.
  static constexpr int kScalesAt = kOctetsAt + 2 * kSuperBlockOctets;  // A nibble for each 16 values.
  static_assert(kScalesAt + kSuperBlockRuns == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<8> octets = packed_at<8>(block + (kOctetsAt + 8 * index));
    const u32 scales = block[kScalesAt + index];
    SignedRun run = with_scales(half_at(block + kDAt), scales & 15, scales >> 4, 8);
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i)
      put_octet(run, i, point_of<Iq2XsGrid>(octets.bits(16 * i, 9)), with_parity(octets.bits(16 * i + 9, 7)));
    return run;
  }
};

struct Iq2S : GridFormat<Iq2S, 82> {
  static constexpr int kId = 33;
  static constexpr const char* kName = "iq2_s";
  static constexpr FileType kFileType{.name = "IQ2_S", .number = 22};
  static constexpr int kSubBlock = kHalfRun;

  static constexpr int kDAt = 0;
  static constexpr int kLowAt = kDAt + kF16Bytes;               // The low byte of each octet's index.
  static constexpr int kSignsAt = kLowAt + kSuperBlockOctets;   // Its eight signs.
  static constexpr int kHighAt = kSignsAt + kSuperBlockOctets;  // The high two bits of its index.
  static constexpr int kScalesAt = kHighAt + kSuperBlockRuns;   // A nibble for each 16 values.
  static_assert(kScalesAt + kSuperBlockRuns == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<4> low = packed_at<4>(block + (kLowAt + 4 * index));
    const Packed<4> signs = packed_at<4>(block + (kSignsAt + 4 * index));
    const u32 high = block[kHighAt + index];
    const u32 scales = block[kScalesAt + index];
    SignedRun run = with_scales(half_at(block + kDAt), scales & 15, scales >> 4, 8);
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i)
      put_octet(run, i, point_of<Iq2SGrid>(low.byte(i) | (high >> (2 * i) & 3) << 8), signs.byte(i));
    return run;
  }
};

// A value is d * (2 * scale + 1) / 4 * magnitude * sign.
struct Iq3Xxs : GridFormat<Iq3Xxs, 98> {
  static constexpr int kId = 34;
  static constexpr const char* kName = "iq3_xxs";
  static constexpr FileType kFileType{.name = "IQ3_XXS", .number = 18, .mostly = 23};
  static constexpr Encoder kEncoder = Encoder::kSearch;

  static constexpr int kDAt = 0;
  static constexpr int kIndicesAt = kDAt + kF16Bytes;  // A byte for each four values.
  // A word for each run: seven signs for each octet, below the scale's nibble.
  static constexpr int kSignsAt = kIndicesAt + 2 * kSuperBlockOctets;
  static_assert(kSignsAt + 4 * kSuperBlockRuns == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p24F; }

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<8> indices = packed_at<8>(block + (kIndicesAt + 8 * index));
    const Packed<4> signs = packed_at<4>(block + (kSignsAt + 4 * index));
    SignedRun run = with_scales(half_at(block + kDAt), signs.nibble(7), signs.nibble(7), 4);
    const auto point = [&](int i) -> u64 { return point_of<Iq3XxsGrid>(indices.byte(i)); };
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i)
      put_octet(run, i, point(2 * i) | point(2 * i + 1) << 32, with_parity(signs.bits(7 * i, 7)));
    return run;
  }
};

// A value is d * (2 * scale + 1) * magnitude * sign.
struct Iq3S : GridFormat<Iq3S, 110> {
  static constexpr int kId = 35;
  static constexpr const char* kName = "iq3_s";
  static constexpr FileType kFileType{.name = "IQ3_S", .number = 21, .mostly = 26};
  static constexpr Encoder kEncoder = Encoder::kSearch;

  static constexpr int kDAt = 0;
  static constexpr int kLowAt = kDAt + kF16Bytes;                 // The low byte of the index of each four values.
  static constexpr int kHighAt = kLowAt + 2 * kSuperBlockOctets;  // Its ninth bit.
  static constexpr int kSignsAt = kHighAt + kSuperBlockRuns;
  static constexpr int kScalesAt = kSignsAt + plane_bytes(1);  // A nibble for each run.
  static_assert(kScalesAt + kSuperBlockRuns / 2 == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE float limit(const Weights& /*w*/) { return 0x1p24F; }

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<8> low = packed_at<8>(block + (kLowAt + 8 * index));
    const Packed<4> signs = packed_at<4>(block + (kSignsAt + 4 * index));
    const u32 high = block[kHighAt + index];
    const u32 scale = block[kScalesAt + index / 2] >> (index % 2 * 4) & 15;
    SignedRun run = with_scales(half_at(block + kDAt), scale, scale, 1);
    const auto point = [&](int i) -> u64 { return point_of<Iq3SGrid>(low.byte(i) | (high >> i & 1) << 8); };
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i) put_octet(run, i, point(2 * i) | point(2 * i + 1) << 32, signs.byte(i));
    return run;
  }
};

// A value is d * (2 * scale + 1) * (point + delta), where a point's values are -1, 0 or 1, and delta is 1/8 or -1/8.
// The runs count in eighths.
template <class Type, int kBytes>
struct DeltaFormat : GridFormat<Type, kBytes> {
 protected:
  static KL_PORTABLE void put_point(CentredRun<kGridZero>& run, int octet, u32 index, bool delta_is_negative) {
    const u64 point = point_of<Iq1Grid>(index);
    const u32 deltas = delta_is_negative ? 0 - kEachByte : kEachByte;
    const int first = 2 * octet;
    run.codes.words[first] = static_cast<u32>(point) + deltas;
    run.codes.words[first + 1] = static_cast<u32>(point >> 32) + deltas;
  }
};

struct Iq1S : DeltaFormat<Iq1S, 50> {
  static constexpr int kId = 29;
  static constexpr const char* kName = "iq1_s";
  static constexpr FileType kFileType{.name = "IQ1_S", .number = 19};

  static constexpr int kDAt = 0;
  static constexpr int kLowAt = kDAt + kF16Bytes;  // The low byte of each octet's index.
  // 16 bits for each run: three more bits of each index, three of scale, and delta's sign.
  static constexpr int kHighAt = kLowAt + kSuperBlockOctets;
  static_assert(kHighAt + 2 * kSuperBlockRuns == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<4> low = packed_at<4>(block + (kLowAt + 4 * index));
    const u32 high = u16_at(block + (kHighAt + 2 * index));
    SignedRun run = with_scales(half_at(block + kDAt), high >> 12 & 7, high >> 12 & 7, 8);
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i) put_point(run, i, low.byte(i) | (high >> (3 * i) & 7) << 8, high >> 15 != 0);
    return run;
  }
};

struct Iq1M : DeltaFormat<Iq1M, 56> {
  static constexpr int kId = 30;
  static constexpr const char* kName = "iq1_m";
  static constexpr FileType kFileType{.name = "IQ1_M", .number = 29};
  static constexpr int kSubBlock = kHalfRun;

  static constexpr int kLowAt = 0;                            // The low byte of each octet's index.
  static constexpr int kHighAt = kLowAt + kSuperBlockOctets;  // A nibble for each: three more bits, and delta's sign.
  // 16 bits for each two runs: three of scale for each 16 values, and then a nibble of d, the lowest first.
  static constexpr int kScalesAt = kHighAt + kSuperBlockOctets / 2;
  static_assert(kScalesAt + kSuperBlockRuns == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE SignedRun unpack(auto block, int index) {
    const Packed<4> low = packed_at<4>(block + (kLowAt + 4 * index));
    const u32 high = u16_at(block + (kHighAt + 2 * index));
    const Packed<8> all = packed_at<8>(block + kScalesAt);
    const F16 d{static_cast<u16>(all.nibble(3) | all.nibble(7) << 4 | all.nibble(11) << 8 | all.nibble(15) << 12)};
    const u32 scales = u16_at(block + (kScalesAt + index / 2 * 2)) >> (index % 2 * 6);
    SignedRun run = with_scales(d.widen(), scales & 7, scales >> 3 & 7, 8);
    KL_UNROLL
    for (int i = 0; i < kRunOctets; ++i)
      put_point(run, i, low.byte(i) | (high >> (4 * i) & 7) << 8, (high >> (4 * i) & 8) != 0);
    return run;
  }
};

}  // namespace kernlet::gguf

namespace kernlet::recipe {
using iq1_s = gguf::Iq1S;
using iq1_m = gguf::Iq1M;
using iq2_xxs = gguf::Iq2Xxs;
using iq2_xs = gguf::Iq2Xs;
using iq2_s = gguf::Iq2S;
using iq3_xxs = gguf::Iq3Xxs;
using iq3_s = gguf::Iq3S;
}  // namespace kernlet::recipe
