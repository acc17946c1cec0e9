// What GGUF's types share. A tensor's only part is its codes: blocks of a fixed size, each with its scales inside.
//
// A type states its block's layout once, as byte offsets named k<Field>At, and asserts that they fill the block. Every
// encoder and decoder uses those names. The fields have ggml's names: d is the scale, and m or dmin the minimum.
#pragma once

#include "core/formats/runs.hpp"

namespace kernlet::gguf {

constexpr int kF16Bytes = 2;

// How a GGUF file refers to a type.
struct FileType {
  const char* name;
  int number;       // ggml_type.
  int mostly = -1;  // general.file_type of a model that is mostly of this type. Only a type with an encoder needs one.
};

// The base of a type with kValues values in each block of kBytes. The type adds kId, kName, kFileType, its offsets, and
// unpack(block, index), which gives the block's run of that index.
//
// The block is a pointer, or a stand-in with `+`, `[]` and load<kBytes>(), for a kernel that has faster loads.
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
  template <int kCount>
  static KL_PORTABLE Packed<kCount> packed_at(auto at) {
    if constexpr (requires { *at; }) {
      return Packed<kCount>::template load<kAlignment>(at);
    } else {
      return at.template load<kCount>();
    }
  }
  static KL_PORTABLE u32 u16_at(auto at) { return *reinterpret_cast<const u16*>(&at[0]); }
  static KL_PORTABLE u32 u32_at(auto at) { return packed_at<4>(at).words[0]; }
  static KL_PORTABLE float half_at(auto at) { return reinterpret_cast<const F16*>(&at[0])->widen(); }
  static KL_PORTABLE Bytes32 bytes_at(auto at) { return packed_at<kRunLength>(at); }

  // Sixteen bytes hold values 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
  static KL_PORTABLE Bytes32 nibbles_at(auto at) {
    const auto both = packed_at<kRunNibbleBytes>(at);
    Bytes32 codes;
    KL_UNROLL
    for (int i = 0; i < Bytes32::kWords; ++i) codes.words[i] = (both.words[i % 4] >> (i / 4 * 4)) & (15 * kEachByte);
    return codes;
  }
};

}  // namespace kernlet::gguf
