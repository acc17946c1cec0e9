// Between the nibbles of a run as a format stores them, and bytes in the order of the columns.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "core/formats/format.hpp"

namespace kernlet::cpu {

template <class Format>
class NibbleOrder {
 public:
  [[gnu::always_inline]] static void unpack(const void* nibbles, u8* bytes) {
    Bytes both;
    std::memcpy(&both, nibbles, kHalf);
    const Bytes low = both & 15;
    const Bytes high = both >> 4;
    Bytes halves[2];
    interleave(low, high, halves, std::make_index_sequence<kHalf>());
    std::memcpy(bytes, halves, sizeof(halves));
  }

  [[gnu::always_inline]] static void pack(const u8* bytes, void* nibbles) {
    Bytes halves[2];
    std::memcpy(halves, bytes, sizeof(halves));
    const Bytes both = join(halves[0], halves[1], std::make_index_sequence<kHalf>());
    std::memcpy(nibbles, &both, kHalf);
  }

  static constexpr int column_in(int slot) {
    int column = 0;
    while (Format::slot_of(column) != slot) ++column;
    return column;
  }

 private:
  static constexpr int kHalf = kRunLength / 2;
  using Bytes = u8 __attribute__((vector_size(16)));

  template <size_t kColumn>
  static constexpr int kSource = Format::slot_of(int{kColumn}) / 2 + Format::slot_of(int{kColumn}) % 2 * kHalf;
  template <size_t kSlot>
  static constexpr int kColumnIn = column_in(kSlot);

  template <size_t... kByte>
  [[gnu::always_inline]] static void interleave(Bytes low, Bytes high, Bytes (&halves)[2],
                                                std::index_sequence<kByte...> /*all*/) {
    halves[0] = __builtin_shufflevector(low, high, kSource<kByte>...);
    halves[1] = __builtin_shufflevector(low, high, kSource<kHalf + kByte>...);
  }

  template <size_t... kByte>
  [[gnu::always_inline]] static Bytes join(Bytes first, Bytes second, std::index_sequence<kByte...> /*all*/) {
    return __builtin_shufflevector(first, second, kColumnIn<2 * kByte>...) |
           __builtin_shufflevector(first, second, kColumnIn<2 * kByte + 1>...) << 4;
  }
};

}  // namespace kernlet::cpu
