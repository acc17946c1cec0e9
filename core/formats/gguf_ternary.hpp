// GGUF's types for models that were trained to two, three or four levels. A block has one f16 scale, d.
#pragma once

#include "core/formats/gguf_k.hpp"

namespace kernlet::gguf {

// A value is d * (digit - 1). A byte holds up to five digits of base 3 as a fraction of 256, so multiplying it by 3^p
// brings digit p to the top. In each field, digit p of every byte comes before digit p + 1 of any.
struct Tq10 : KFormat<Tq10, 54> {
  static constexpr int kId = 36;
  static constexpr const char* kName = "tq1_0";
  static constexpr FileType kFileType{.name = "TQ1_0", .number = 34};

  static constexpr int kFirstAt = 0;               // Values 0 to 159.
  static constexpr int kSecondAt = kFirstAt + 32;  // Values 160 to 239.
  static constexpr int kLastAt = kSecondAt + 16;   // The last 16, four in each byte.
  static constexpr int kDAt = kLastAt + 4;
  static_assert(kDAt + kF16Bytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE CentredRun<1> unpack(auto block, int index) {
    CentredRun<1> run{{}, {half_at(block + kDAt), half_at(block + kDAt)}};
    const u32 last = u32_at(block + kLastAt);
    KL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int sixteenth = 2 * index + half;
      const auto bytes = packed_at<kHalfRun>(block + (sixteenth < 10 ? kFirstAt + half * kHalfRun : kSecondAt));
      const u32 power = power_of_3(sixteenth < 10 ? index : (sixteenth - 10) % 5);
      KL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const bool is_last = half == 1 && index == kSuperBlockRuns - 1;
        run.codes.words[4 * half + i] = digits(is_last ? last : bytes.words[i], is_last ? power_of_3(i) : power);
      }
    }
    return run;
  }

 private:
  static KL_PORTABLE constexpr u32 power_of_3(int p) { return static_cast<u32>(0x511B090301ULL >> (8 * p)) & 255; }

  // One digit of each of four bytes. Alternate bytes are multiplied at once, in 16 bits each.
  static KL_PORTABLE u32 digits(u32 bytes, u32 power) {
    constexpr u32 kEven = 0x00FF00FF;
    const auto top = [&](u32 two) { return (((two & kEven) * power) & kEven) * 3 & ~kEven; };
    return top(bytes) >> 8 | top(bytes >> 8);
  }
};

// A value is d * (code - 1).
struct Tq20 : KFormat<Tq20, 66> {
  static constexpr int kId = 37;
  static constexpr const char* kName = "tq2_0";
  static constexpr FileType kFileType{.name = "TQ2_0", .number = 35};

  static constexpr int kCodesAt = 0;
  static constexpr int kDAt = kCodesAt + plane_bytes(2);
  static_assert(kDAt + kF16Bytes == kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE CentredRun<1> unpack(auto block, int index) {
    return {bit_pairs_at(block + kCodesAt, index), {half_at(block + kDAt), half_at(block + kDAt)}};
  }
};

// Q1_0, where a value is -d or d, and Q2_0, where it is d * (code - 1). The codes are one stream, lowest bit first.
template <int kBits>
struct BitStream : BlockFormat<BitStream<kBits>, 128 / kBits, 18> {
  static constexpr int kDAt = 0;
  static constexpr int kCodesAt = kDAt + kF16Bytes;
  static_assert(kCodesAt + 128 / 8 == BitStream::kBlockBytes, "the fields must fill the block");

  static KL_PORTABLE CentredRun<1> unpack(auto block, int index) {
    constexpr int kRunBytes = kRunLength * kBits / 8;
    const Packed<kRunBytes> stream = BitStream::template packed_at<kRunBytes>(block + (kCodesAt + index * kRunBytes));
    Bytes32 codes = stream.template spread<kBits>();
    KL_UNROLL
    for (u32& word : codes.words) word *= kBits == 1 ? 2 : 1;
    const float d = BitStream::half_at(block + kDAt);
    return {codes, {d, d}};
  }
};

struct Q10 : BitStream<1> {
  static constexpr int kId = 38;
  static constexpr const char* kName = "q1_0";
  static constexpr FileType kFileType{.name = "Q1_0", .number = 41};
};

struct Q20 : BitStream<2> {
  static constexpr int kId = 39;
  static constexpr const char* kName = "q2_0";
  static constexpr FileType kFileType{.name = "Q2_0", .number = 42};
};

}  // namespace kernlet::gguf

namespace kernlet::recipe {
using tq1_0 = gguf::Tq10;
using tq2_0 = gguf::Tq20;
using q1_0 = gguf::Q10;
using q2_0 = gguf::Q20;
}  // namespace kernlet::recipe
