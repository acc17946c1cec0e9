// Groups of 8 residuals of one width, low bits first. A group takes as many bytes as its width has bits.
#pragma once

#include "core/cpu/compress/chunks.hpp"

namespace kernlet::cpu {

// Both functions may touch 16 bytes past the group.
template <class Vectors, class Integer>
struct BitPacking {
  static constexpr int kGroup = compressed::kGroupLength;
  static constexpr int kWidestHalved = 16;

  static void pack(const Integer* values, int width, u8* to) {
    const auto offset = compressed::residual_offset<Integer>(width);
    if (width <= kWidestHalved) {
      const auto [low, high] = Vectors::Groups::merge_fours(values, offset, width);
      const int whole_bytes = width / 2;
      store<u64>(to, low);
      store<u64>(to + whole_bytes, low >> 4 * whole_bytes >> 4 * whole_bytes | high << 4 * (width % 2));
      return;
    }
    u64 pending = 0;
    for (int i = 0, held = 0; i < kGroup; ++i) {
      const u64 value = static_cast<Integer>(values[i] + offset);
      pending |= value << held;
      store<u64>(to, pending);
      const bool is_full = held + width >= 64;
      pending = is_full ? value >> 1 >> (63 - held) : pending;
      to += is_full ? 8 : 0;
      held = (held + width) % 64;
    }
    store<u64>(to, pending);
  }

  static void unpack(const u8* from, int width, Integer* values) {
    const auto offset = compressed::residual_offset<Integer>(width);
    if (width <= kWidestHalved) {
      Vectors::Groups::split_fours(load<u64>(from), load<u64>(from + width / 2) >> 4 * (width % 2), offset, width,
                                   values);
      return;
    }
    const u64 mask = ~u64{0} >> (64 - width);
    for (unsigned i = 0, bit = 0; i < kGroup; ++i, bit += width) {
      u64 bits = load<u64>(from + bit / 8) >> bit % 8;
      if constexpr (sizeof(Integer) == 8) bits |= u64{from[bit / 8 + 8]} << 1 << (63 - bit % 8);
      values[i] = (bits & mask) - offset;
    }
  }
};

}  // namespace kernlet::cpu
