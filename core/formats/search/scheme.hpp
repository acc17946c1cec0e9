// A format as the search for scales sees it. It is data, so that one search serves all formats.
//
// A block is the values whose scales are stored together, and a sub-block those that share one. A value decodes to
// scale * (level - zero). Every backend does the same arithmetic in the same order, and never fuses a product with a
// sum, so all give the same bytes.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::search {

constexpr int kLines = 16;  // The scales and zeros that are tried at once.
constexpr int kMostSubBlocks = 16;
constexpr i64 kLongestRow = 1 << 28;  // Of a grouped format, so that 32 bits count the bits of its codes.
constexpr int kOctetLength = 8;       // The values that share their signs' parity in a grid format.
constexpr int kPointLength = 4;

// An array of small integers. Each 2^width_shift bytes hold that many in their lowest bits, as many more in the bits
// above, and so on. A width of one byte makes it a plain stream of bits.
struct Plane {
  u8 at = 0;
  u8 bits = 0;
  u8 width_shift = 0;

  [[nodiscard]] KL_PORTABLE u32 get(const u8* block, u32 index) const {
    return (block[byte_of(index)] >> shift_of(index)) & ((1U << bits) - 1);
  }
  KL_PORTABLE void put(u8* block, u32 index, u32 value) const {
    const u32 mask = ((1U << bits) - 1) << shift_of(index);
    const u32 placed = (value << shift_of(index)) & mask;
    u8* to = block + byte_of(index);
    to[0] = static_cast<u8>((to[0] & ~mask) | placed);
    if (mask > 255) to[1] = static_cast<u8>((to[1] & ~(mask >> 8)) | placed >> 8);
  }

 private:
  [[nodiscard]] KL_PORTABLE u32 shift_of(u32 index) const { return (index >> width_shift) * bits % 8; }
  [[nodiscard]] KL_PORTABLE u32 byte_of(u32 index) const {
    return at + ((index >> width_shift) * bits / 8 << width_shift) + (index & ((1U << width_shift) - 1));
  }
};

// Integers whose high bits may lie in a plane of their own. What is stored is the integer plus the bias.
struct Field {
  Plane low;
  Plane high = {};
  int bias = 0;

  [[nodiscard]] KL_PORTABLE int get(const u8* block, u32 index) const {
    return static_cast<int>(low.get(block, index) | high.get(block, index) << low.bits) - bias;
  }
  KL_PORTABLE void put(u8* block, u32 index, int value) const {
    const auto stored = static_cast<u32>(value + bias);
    low.put(block, index, stored);
    if (high.bits != 0) high.put(block, index, stored >> low.bits);
  }
};

// The levels are the integers from `lowest` to `highest`, a table, or the points of a grid with any signs.
struct Codebook {
  float lowest = 0;
  float highest = 0;
  int grid_points = 0;
  bool has_table = false;
  bool has_parity = false;    // An octet has an even number of negative values.
  float levels[16] = {};      // They rise. A level's place is its rank.
  float thresholds[16] = {};  // Entry i separates rank i from i + 1.
  u8 codes[16] = {};
};

// What a sub-block's scale is, in terms of its block's d and its own multiple m.
enum class Scales : u8 {
  kFloat,        // d
  kMultiple,     // d * m
  kOddMultiple,  // d * (2m + 1) * odd_unit
  kE4m3,         // d * E4M3(m), where d is the tensor's
  kE8m0,         // E8M0(m)
};

enum class Zeros : u8 {
  kNone,
  kInteger,   // The zero is `minimum`.
  kFloat,     // dmin is added to the values.
  kMultiple,  // dmin * minimum is taken from them.
};

enum class Layout : u8 { kGguf, kGrouped, kNibbles };

struct Scheme {
  Codebook book;
  Layout layout = Layout::kGguf;
  Scales scales = Scales::kFloat;
  Zeros zeros = Zeros::kNone;
  bool has_signed_scales = false;
  int scale_dtype = F16::kDtype;  // Of d.
  int sub_block = 0;              // 0 if it is the whole block.
  int lowest_multiple = 0;
  int highest_multiple = 0;
  float odd_unit = 1;
  float limit = kLargestFloat;

  Field codes = {};
  // The rest is for GGUF's blocks.
  Field multiples = {};
  u8 d_at = 0;
  u8 dmin_at = 0;
  u8 signs_at = 0;
  u8 block_bytes = 0;
};

// How a search starts. A line's scale is its factor times a sub-block's width, which without zeros is its extreme. With
// zeros, the lowest value then lies its margin of steps below the first level.
struct Starts {
  float factors[kLines];
  float margins[kLines];
  int passes;
  float emphasis;  // What a large value's weight gains for each mean magnitude of its block.
};

// A sub-block's scale and zero, as they are stored.
struct Scale {
  float d = 0;
  float dmin = 0;
  int multiple = 0;
  int minimum = 0;
};

struct Line {
  float scale;
  float zero;
};

}  // namespace kernlet::search
