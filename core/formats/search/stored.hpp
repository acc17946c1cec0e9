// Reads and writes the scales and codes of one block, by its format's scheme.
#pragma once

#include "core/formats/gguf_k.hpp"
#include "core/formats/grouped.hpp"
#include "core/formats/minifloat.hpp"
#include "core/formats/nested_scales.hpp"
#include "core/formats/search/scheme.hpp"

namespace kernlet::search {

KL_PORTABLE float scale_of(const Scheme& s, const Scale& stored) {
  const auto multiple = static_cast<float>(stored.multiple);
  switch (s.scales) {
    case Scales::kMultiple: return rounded_product(stored.d, multiple);
    case Scales::kOddMultiple: return rounded_product(stored.d, (2 * multiple + 1) * s.odd_unit);
    case Scales::kE4m3: return rounded_product(stored.d, E4m3::decode(stored.multiple));
    case Scales::kE8m0: return E8m0::decode(stored.multiple);
    default: return stored.d;
  }
}

// What the lowest code of a format with zeros decodes to.
KL_PORTABLE float offset_of(const Scheme& s, const Scale& stored) {
  if (s.zeros == Zeros::kFloat) return stored.dmin;
  return -rounded_product(s.zeros == Zeros::kInteger ? stored.d : stored.dmin, static_cast<float>(stored.minimum));
}

class StoredBlock {
 public:
  KL_PORTABLE StoredBlock(const Scheme& s, const Weights& w, i64 row, i64 column) : s_(s), w_(w) {
    if (s.layout == Layout::kGrouped) {
      const i64 group = static_cast<u32>(column) / static_cast<u32>(w.block_columns);
      const i64 start = group * w.block_columns;
      const int bits = s.codes.low.bits;
      // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): the bytes of one run.
      const i64 row_bytes = bits == 8 ? w.columns : divide_up<i64>(w.columns, kRunLength) * (kRunLength / 8 * bits);
      index_ = row * w.blocks_per_row + group;
      first = w.index_of(row, start);
      length = static_cast<int>(lesser(w.block_columns, w.columns - start));
      bytes_ = w.part<u8>(kCodes) + row * row_bytes + start * bits / 8;
    } else {
      index_ = w.index_of(row, column) >> w.block_shift;
      first = index_ << w.block_shift;
      length = static_cast<int>(lesser(w.block_columns, w.count - first));
      bytes_ = w.part<u8>(kCodes) + (s.layout == Layout::kGguf ? index_ * s.block_bytes : first / 2);
    }
  }
  static KL_PORTABLE StoredBlock numbered(const Scheme& s, const Weights& w, i64 index) {
    if (s.layout != Layout::kGrouped) return {s, w, 0, index << w.block_shift};
    return {s, w, index / w.blocks_per_row, index % w.blocks_per_row * w.block_columns};
  }

  // The codes that its bytes hold, with those that pad them.
  [[nodiscard]] KL_PORTABLE int stored_length() const {
    return round_up(length, s_.layout == Layout::kNibbles ? 2 : (s_.codes.low.bits == 8 ? 1 : kRunLength));
  }
  KL_PORTABLE void clear() const {
    const i64 bytes = s_.layout == Layout::kGguf ? s_.block_bytes : i64{stored_length()} * s_.codes.low.bits / 8;
    for (i64 i = 0; i < bytes; ++i) bytes_[i] = 0;
  }

  [[nodiscard]] KL_PORTABLE Scale scale(int sub_block) const {
    if (s_.layout == Layout::kGrouped) {
      return {.d = load_float(w_.parts[kScales], s_.scale_dtype, index_),
              .minimum = s_.zeros == Zeros::kInteger ? w_.part<u8>(kZeros)[index_] : 0};
    }
    if (s_.layout == Layout::kNibbles) {
      if (s_.scales == Scales::kFloat) return {nested::block_scale(w_, index_)};
      const i64 global = w_.one_scale ? 0 : first / w_.columns / w_.block_rows;
      return {.d = s_.scales == Scales::kE4m3 ? w_.part<float>(kScaleScales)[global] : 1,
              .multiple = w_.part<u8>(kScales)[index_]};
    }
    Scale found{half_at(s_.d_at).widen(), s_.zeros == Zeros::kNone ? 0 : half_at(s_.dmin_at).widen()};
    if (w_.format == gguf::Q4K::kId || w_.format == gguf::Q5K::kId) {
      found.multiple = gguf::Q4K::scale_of(bytes_, sub_block);
      found.minimum = gguf::Q4K::minimum_of(bytes_, sub_block);
    } else if (s_.sub_block != 0) {
      const int stored = s_.multiples.get(bytes_, place_of_multiple(sub_block));
      found.multiple = s_.zeros == Zeros::kMultiple ? stored & 15 : static_cast<signed char>(stored);
      found.minimum = s_.zeros == Zeros::kMultiple ? stored >> 4 : 0;
    }
    return found;
  }

  // The block must have been cleared. NVFP4's d is not the block's to store.
  KL_PORTABLE void put_scale(int sub_block, const Scale& scale) const {
    if (s_.layout != Layout::kGguf) {
      if (s_.scales == Scales::kFloat) store_float(w_.parts[kScales], s_.scale_dtype, index_, scale.d);
      if (s_.scales != Scales::kFloat) w_.part<u8>(kScales)[index_] = static_cast<u8>(scale.multiple);
      if (s_.zeros == Zeros::kInteger) w_.part<u8>(kZeros)[index_] = static_cast<u8>(scale.minimum);
      return;
    }
    if (sub_block == 0) half_at(s_.d_at) = F16::from(scale.d);
    if (sub_block == 0 && s_.zeros != Zeros::kNone) half_at(s_.dmin_at) = F16::from(scale.dmin);
    if (w_.format == gguf::Q4K::kId || w_.format == gguf::Q5K::kId) {
      gguf::Q4K::put_scale(bytes_, sub_block, scale.multiple, scale.minimum);
    } else if (s_.sub_block != 0) {
      s_.multiples.put(bytes_, place_of_multiple(sub_block), scale.multiple + 16 * scale.minimum);
    }
  }

  // `ranks` are integer levels, or ranks in the table, of the values from `from` on.
  KL_PORTABLE void put_ranks(int from, const int* ranks, int count) const {
    const Field codes = s_.codes;
    const u8* table = s_.book.has_table ? s_.book.codes : nullptr;
    const bool is_mixed = s_.layout == Layout::kGrouped && codes.low.bits == 4;
    const u32 swap = s_.layout == Layout::kNibbles && s_.scales == Scales::kFloat ? 1 : 0;
    u8* bytes = bytes_;
    KL_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const u32 place = from + i;
      codes.put(bytes, is_mixed ? Grouped<4>::slot_of(place) : place ^ swap,
                table != nullptr ? table[ranks[i]] : ranks[i]);
    }
  }

  // Bit i of `signs` negates value i of the octet.
  KL_PORTABLE void put_octet(int octet, const int (&points)[2], u32 signs) const {
    s_.codes.put(bytes_, 2 * octet, points[0]);
    s_.codes.put(bytes_, 2 * octet + 1, points[1]);
    if (s_.book.has_parity) {
      Plane{static_cast<u8>(s_.signs_at + octet / 4 * 4), 7}.put(bytes_, octet % 4, signs);
    } else {
      bytes_[s_.signs_at + octet] = static_cast<u8>(signs);
    }
  }

  i64 first;  // Its first value, counted through the tensor.
  int length;

 private:
  [[nodiscard]] KL_PORTABLE F16& half_at(int at) const { return *reinterpret_cast<F16*>(bytes_ + at); }
  // IQ3_XXS keeps a multiple in the last nibble of its run's signs.
  [[nodiscard]] KL_PORTABLE int place_of_multiple(int sub_block) const {
    return s_.book.has_parity ? 8 * sub_block + 7 : sub_block;
  }

  const Scheme& s_;
  const Weights& w_;
  i64 index_;
  u8* bytes_;
};

}  // namespace kernlet::search
