// The steps on a group of 8 integers that compilers do not vectorize, in plain C++. groups_avx2.hpp has the same
// members.
#pragma once

#include <array>

#include "core/formats/compressed/tile.hpp"

namespace kernlet::cpu {

struct PlainGroups {
  static constexpr int kGroup = compressed::kGroupLength;

  // The OR of n ^ n << 1 over kGroup integers n.
  template <class Integer>
  static Integer width_bits(const Integer* integers) {
    Integer bits = 0;
    for (int i = 0; i < kGroup; ++i) bits |= integers[i] ^ integers[i] << 1;
    return bits;
  }

  // Adds `offset` to kGroup integers, which then have at most `width` bits, at most 16. Gives the first four and the
  // last four side by side, the first lowest.
  template <class Integer>
  static std::array<u64, 2> merge_fours(const Integer* integers, Integer offset, int width) {
    std::array<u64, 2> merged{};
    for (int i = 0; i < kGroup; ++i) merged[i / 4] |= u64{static_cast<Integer>(integers[i] + offset)} << i % 4 * width;
    return merged;
  }

  // Undoes the function above. Bits above each four integers are ignored.
  template <class Integer>
  static void split_fours(u64 low, u64 high, Integer offset, int width, Integer* integers) {
    for (int i = 0; i < kGroup; ++i)
      integers[i] = ((i < 4 ? low : high) >> i % 4 * width & ((1U << width) - 1)) - offset;
  }

  // An inclusive prefix sum that starts from `sum`. `count` is a multiple of kGroup.
  template <class Integer>
  static void add_up(Integer* integers, int count, Integer sum) {
    for (int i = 0; i < count; ++i) integers[i] = sum += integers[i];
  }
};

}  // namespace kernlet::cpu
