// What GGUF's types share. A tensor's only part is its codes: blocks of a fixed size, each with its scales inside.
//
// A type states its block's layout once, as byte offsets named k<Field>At, and asserts that they fill the block. Every
// encoder and decoder uses those names. The fields have ggml's names: d is the scale, and m or dmin the minimum.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::gguf {

using Bytes32 = Packed<kRunLength>;

constexpr int kF16Bytes = 2;
constexpr int kRunNibbleBytes = kRunLength / 2;

// How a GGUF file refers to a type.
struct FileType {
  const char* name;
  int number;       // ggml_type.
  int mostly = -1;  // general.file_type of a model that is mostly of this type. Only a type with an encoder needs one.
};

// The base of a type with kValues values in each block of kBytes. The type adds kId, kName, kFileType, its offsets, and
// unpack(block, index), which gives the block's run of that index.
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

// The three kinds of unpacked run, with a byte for each code. Scales and offsets are for each half of the run.

// A value is scale * (code - kZero).
template <int kZero>
struct CentredRun {
  Bytes32 codes;
  float scales[2];
  [[nodiscard]] KL_PORTABLE float at(const float* /*table*/, int i) const {
    return rounded_product(scales[i / 16], difference_of(codes.byte(i), kZero));
  }
};

// A value is scale * code + offset.
struct OffsetRun {
  CentredRun<0> scaled;
  float offsets[2];
  [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
    return rounded_sum(scaled.at(table, i), offsets[i / 16]);
  }
};

// A value is scale * table[code].
struct TableRun {
  Bytes32 codes;
  float scale;
  [[nodiscard]] KL_PORTABLE float at(const float* table, int i) const {
    return rounded_product(scale, table[codes.byte(i)]);
  }
};

}  // namespace kernlet::gguf
