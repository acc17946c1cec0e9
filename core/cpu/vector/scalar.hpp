// The vector layer in plain C++. Each instruction set has a struct with these members, and a kernel's body is a
// template over it.
#pragma once

#include <array>

#include "core/formats/format.hpp"

namespace kernlet::cpu {

struct ScalarVectors {
  static constexpr int kLanes = 8;
  using Floats = std::array<float, kLanes>;
  using Table = Levels;

  static Floats zero() { return {}; }

  static Floats load(const float* from) {
    Floats result;
    for (int i = 0; i < kLanes; ++i) result[i] = from[i];
    return result;
  }

  static void store(float* to, const Floats& values) {
    for (int i = 0; i < kLanes; ++i) to[i] = values[i];
  }

  // a * b + c, fused or not.
  static Floats multiply_add(const Floats& a, const Floats& b, Floats c) {
    for (int i = 0; i < kLanes; ++i) c[i] += a[i] * b[i];
    return c;
  }

  static float sum(const Floats& v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

  static Table scaled_table(Levels levels, float scale) {
    for (float& level : levels.of) level *= scale;
    return levels;
  }

  // Looks up kLanes 4-bit codes, the high nibble of each byte first.
  static Floats look_up_nibbles(const Table& table, const u8* codes) {
    Floats result;
    for (int i = 0; i < kLanes; i += 2) {
      result[i] = table.of[codes[i / 2] >> 4];
      result[i + 1] = table.of[codes[i / 2] & 15];
    }
    return result;
  }

  // The OR of n ^ n << 1 over kLanes integers n.
  template <class Integer>
  static Integer width_bits(const Integer* integers) {
    Integer bits = 0;
    for (int i = 0; i < kLanes; ++i) bits |= integers[i] ^ integers[i] << 1;
    return bits;
  }

  // Adds `offset` to kLanes integers, which then have at most `width` bits, at most 16. Gives the first four and the
  // last four side by side, the first lowest.
  template <class Integer>
  static std::array<u64, 2> merge_fours(const Integer* integers, Integer offset, int width) {
    std::array<u64, 2> merged{};
    for (int i = 0; i < kLanes; ++i) merged[i / 4] |= u64{static_cast<Integer>(integers[i] + offset)} << i % 4 * width;
    return merged;
  }

  // The reverse. Bits above the fours are ignored.
  template <class Integer>
  static void split_fours(u64 low, u64 high, Integer offset, int width, Integer* integers) {
    for (int i = 0; i < kLanes; ++i)
      integers[i] = ((i < 4 ? low : high) >> i % 4 * width & ((1U << width) - 1)) - offset;
  }

  // Each becomes `sum` plus itself and all before it. `count` is a multiple of kLanes.
  template <class Integer>
  static void add_up(Integer* integers, int count, Integer sum) {
    for (int i = 0; i < count; ++i) integers[i] = sum += integers[i];
  }

  static void widen(const F16* from, int count, float* to) {
    for (int i = 0; i < count; ++i) to[i] = from[i].widen();
  }

  static void narrow(const float* from, int count, F16* to) {
    for (int i = 0; i < count; ++i) to[i] = F16::from(from[i]);
  }
};

}  // namespace kernlet::cpu
