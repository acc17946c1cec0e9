// What GGUF's types share. The only part is the codes: blocks of a fixed size, each with its scales inside.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::gguf {

using Bytes32 = Packed<kRunLength>;

// A type has unpack(block, index), which gives the block's run of that index.
template <class Type, int kValues, int kBytes>
struct BlockFormat : FormatDefaults {
  static constexpr Rules kRules{.default_block = kValues, .column_multiple = kValues};
  static constexpr Encoder kEncoder = Encoder::kNone;
  static constexpr int kBlockBytes = kBytes;
  static constexpr int kAlignment = kBytes % 2 == 0 ? 2 : 1;

  static KL_PORTABLE bool is_flat(const Weights& /*w*/) { return true; }
  static KL_PORTABLE i64 cut_step(const Weights& /*w*/) { return kValues; }
  static KL_PORTABLE PartLayout layout(const Weights& w, int role) {
    return role == kCodes ? PartLayout{.bytes = w.count / kValues * kBytes, .alignment = kAlignment} : PartLayout{};
  }

  static KL_PORTABLE auto fetch(const Weights& w, i64 row, i64 column, int /*length*/) {
    const auto index = static_cast<u64>(w.index_of(row, column));
    return Type::unpack(w.part<u8>(kCodes) + index / kValues * kBytes, static_cast<int>(index % kValues / kRunLength));
  }

 protected:
  static KL_PORTABLE float half_at(const u8* at) { return reinterpret_cast<const F16*>(at)->widen(); }
  static KL_PORTABLE Bytes32 bytes_at(const u8* at) { return Bytes32::load<kAlignment>(at); }

  // Sixteen bytes hold values 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
  static KL_PORTABLE Bytes32 nibbles_at(const u8* at) {
    const auto both = Packed<16>::load<kAlignment>(at);
    Bytes32 codes;
    KL_UNROLL
    for (int i = 0; i < Bytes32::kWords; ++i) codes.words[i] = (both.words[i % 4] >> (i / 4 * 4)) & (15 * kEachByte);
    return codes;
  }
};

// The three kinds of run. Each half of one has its own scale and offset.
template <int kZero>
struct CentredRun {
  Bytes32 codes;
  float scales[2];
  [[nodiscard]] KL_PORTABLE float at(const float* /*table*/, int i) const {
    return rounded_product(scales[i / 16], difference_of(codes.byte(i), kZero));
  }
};

struct OffsetRun {
  CentredRun<0> scaled;
  float offsets[2];
  [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
    return rounded_sum(scaled.at(table, i), offsets[i / 16]);
  }
};

struct TableRun {
  Bytes32 codes;
  float scale;
  [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
    return rounded_product(scale, table[codes.byte(i)]);
  }
};

}  // namespace kernlet::gguf
