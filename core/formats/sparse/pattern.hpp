// Where the entries of a sparse matrix are. Nothing here trusts its offsets or indices.
#pragma once

#include "core/formats/selection.hpp"
#include "core/formats/sparse/elements.hpp"

namespace kernlet::sparse {

constexpr int kLongestVector = 8;

// The C API's KL_CAUSE_ values.
enum Cause : u8 { kBadIndex = 4, kBadOffsets = 13, kOverflow = 14 };

// The fault of lowest index that a thread has seen. The key has the cause in its low four bits.
struct Fault {
  u64 key = ~u64{0};

  KL_PORTABLE void note(Cause cause, i64 index) { key = lesser(key, static_cast<u64>(index) << 4 | cause); }
  [[nodiscard]] KL_PORTABLE bool exists() const { return key != ~u64{0}; }
  [[nodiscard]] KL_PORTABLE int cause() const { return static_cast<int>(key & 15); }
  [[nodiscard]] KL_PORTABLE i64 index() const { return static_cast<i64>(key >> 4); }
};

// The part of an axis that a piece of work holds.
struct Extent {
  i64 first;
  i64 count;
  i64 whole;
};

struct Span {
  i64 begin;
  i64 end;
};

// The 2:4 metadata is in the order that the sparse tensor cores take. A word serves 16 columns of rows r and r + 8,
// in its low and high half. Each kept value has two bits, its position among its four columns.
namespace two_of_four {

constexpr int kColumnMultiple = 128;
constexpr int kBlockRows = 16;
constexpr int kScaledSlots = 128;      // 4-bit values have a scale for each block of so many in a row.
constexpr u32 kFirstTwo = 0x44444444;  // Metadata that keeps the first two of every four columns.

// The values that a row keeps. A block of 16 rows has as many metadata words.
KL_PORTABLE constexpr i64 slots_for(i64 columns) { return round_up<i64>(columns, kColumnMultiple) / 2; }

KL_PORTABLE constexpr i64 scales_for(i64 columns) { return divide_up<i64>(slots_for(columns), kScaledSlots); }

KL_PORTABLE constexpr i64 word_of(i64 row, i64 slot, i64 slots) {
  return row / kBlockRows * slots + slot / 32 * 32 + row % 8 * 4 + slot / 8 % 4;
}
KL_PORTABLE constexpr int shift_of(i64 row, i64 slot) { return static_cast<int>(row / 8 % 2 * 16 + slot % 8 * 2); }

// In each four bits of a metadata word, the second position must be after the first. This has bit 2 set where it is.
KL_PORTABLE constexpr u32 rising_bits(u32 word) { return (word >> 2 & 0x33333333) + (~word & 0x33333333); }
KL_PORTABLE constexpr bool is_rising(u32 word) { return (rising_bits(word) & 0x44444444) == 0x44444444; }

}  // namespace two_of_four

// A band is the rows that share their entries. Bands, entries and columns count from the piece's first.
struct Pattern {
  static constexpr i64 kElsewhere = -1;  // Another piece holds the column.
  static constexpr i64 kFaulty = -2;

  const void* offsets;
  const void* indices;
  Extent rows;
  Extent columns;
  Extent entries;
  int vector_shift;
  bool wide_offsets;
  bool wide_indices;
  bool is_two_of_four;  // A band is then a row, and its entries count from 0.

  [[nodiscard]] KL_PORTABLE int vector_length() const { return 1 << vector_shift; }
  [[nodiscard]] KL_PORTABLE i64 bands() const { return (rows.count + vector_length() - 1) >> vector_shift; }
  [[nodiscard]] KL_PORTABLE int rows_in(i64 band) const {
    return static_cast<int>(lesser<i64>(rows.count - (band << vector_shift), vector_length()));
  }

  // A band's entries in the vector layout. The span is empty if the offsets are faulty.
  [[nodiscard]] KL_PORTABLE Span vectors_of(i64 band, Fault& fault) const {
    const i64 begin = load_index(offsets, wide_offsets, band);
    const i64 end = load_index(offsets, wide_offsets, band + 1);
    const i64 row = rows.first + (band << vector_shift);
    const bool begins_badly = begin < entries.first || begin > entries.whole || (row == 0 && begin != 0);
    const bool is_last = row + vector_length() >= rows.whole;
    if (begins_badly || end < begin || end > entries.first + entries.count || (is_last && end != entries.whole)) {
      fault.note(kBadOffsets, (row >> vector_shift) + (begins_badly ? 0 : 1));
      return {0, 0};
    }
    return {begin - entries.first, end - entries.first};
  }

  [[nodiscard]] KL_PORTABLE i64 index_of(i64 entry) const { return load_index(indices, wide_indices, entry); }

  [[nodiscard]] KL_PORTABLE i64 checked_column(i64 entry, i64 index, Fault& fault) const {
    if (static_cast<u64>(index) - columns.first < static_cast<u64>(columns.count)) return index - columns.first;
    if (static_cast<u64>(index) < static_cast<u64>(columns.whole)) return kElsewhere;
    fault.note(kBadIndex, entries.first + entry);
    return kFaulty;
  }

  // The next two take either layout.
  [[nodiscard]] KL_PORTABLE Span entries_of(i64 band, Fault& fault) const {
    return is_two_of_four ? Span{0, two_of_four::slots_for(columns.whole)} : vectors_of(band, fault);
  }

  [[nodiscard]] KL_PORTABLE i64 column_of(i64 band, i64 entry, Fault& fault) const {
    if (!is_two_of_four) return checked_column(entry, index_of(entry), fault);
    const i64 slots = two_of_four::slots_for(columns.whole);
    const u32 word = static_cast<const u32*>(indices)[two_of_four::word_of(band, entry, slots)];
    if (!two_of_four::is_rising(word)) {
      fault.note(kBadIndex, two_of_four::word_of(rows.first + band, entry, slots));
      return kFaulty;
    }
    const i64 column = entry / 2 * 4 + (word >> two_of_four::shift_of(band, entry) & 3);
    return column < columns.whole ? column : kElsewhere;
  }

  // The lines of the values are the vectors, or for 2:4 the rows.
  [[nodiscard]] KL_PORTABLE i64 value_line(i64 band, i64 entry) const { return is_two_of_four ? band : entry; }
  [[nodiscard]] KL_PORTABLE i64 value_place(i64 entry, int row_in_band) const {
    return is_two_of_four ? entry : row_in_band;
  }
};

}  // namespace kernlet::sparse
