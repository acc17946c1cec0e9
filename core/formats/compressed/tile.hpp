// How a tile of a compressed stream is described. docs/reference/stream-format.md has the layout of its body.
#pragma once

#include "core/formats/compressed/container.hpp"

namespace kernlet::compressed {

// A tile is 32 lanes of 32 consecutive values, and a lane is 4 groups. A group's residuals share a width.
constexpr int kLaneLength = 32;
constexpr int kTileLanes = kTileLength / kLaneLength;
constexpr int kGroupLength = 8;
constexpr int kLaneGroups = kLaneLength / kGroupLength;
constexpr int kTileGroups = kTileLength / kGroupLength;

// A residual is the integer itself, its first difference or its second.
constexpr int kOrders = 3;
constexpr int kSampledGroup = 1;  // An encoder takes the order that packs this group of every lane best.
constexpr int kWidthCodeBits = 4;
constexpr int kLargestWidthCode = (1 << kWidthCodeBits) - 1;

enum class TileKind : u8 {
  kSteps,
  kStepsAndOneException,  // Any number of exceptions, all with the same bits.
  kStepsAndExceptions,
  kExact  // The integers are the values' own bits.
};

// A descriptor is stored in 16 bits: the body's words in the low 12, then the order in two, and the kind in two.
struct TileDescriptor {
  // With kExact, the body is the values themselves. With the first two kinds it is coded as exponents.hpp says.
  static constexpr int kRawOrder = 3;

  int body_bytes;
  int order;
  TileKind kind;

  static KL_PORTABLE TileDescriptor from(u16 bits) {
    return {4 * (bits & 0xFFF), bits >> 12 & 3, static_cast<TileKind>(bits >> 14)};
  }
  [[nodiscard]] KL_PORTABLE u16 bits() const {
    return static_cast<u16>(body_bytes / 4 | order << 12 | static_cast<int>(kind) << 14);
  }
  [[nodiscard]] KL_PORTABLE bool has_exceptions() const { return kind != TileKind::kSteps && kind != TileKind::kExact; }

  static KL_PORTABLE TileDescriptor of_exponents(int bytes, bool has_zeros) {
    return {bytes, kRawOrder, static_cast<TileKind>(has_zeros ? 1 : 0)};
  }
  [[nodiscard]] KL_PORTABLE bool is_raw() const { return order == kRawOrder && kind == TileKind::kExact; }
  [[nodiscard]] KL_PORTABLE bool has_exponents() const { return order == kRawOrder && static_cast<int>(kind) < 2; }

  // `raw_bytes` is 0 for the tiles that a last chunk lacks.
  [[nodiscard]] KL_PORTABLE bool is_possible(int raw_bytes, int dtype, bool may_have_exponents) const {
    if (raw_bytes == 0) return bits() == 0;
    if (is_raw()) return body_bytes == raw_bytes;
    return body_bytes <= raw_bytes && (order == kRawOrder ? may_have_exponents && has_exponents() : !is_fp8(dtype));
  }
};

// What a tile's residuals share, stored in 16 bits: the base in six, the shift in six, and then is_folded. A tile
// without residuals stores none, and its fields are zero.
struct Packing {
  int base = 0;            // Added to every width code but 0.
  int shift = 0;           // The low bits that all of its integers lack.
  bool is_folded = false;  // Exact values of both signs have the sign moved below the magnitude.

  static KL_PORTABLE bool is_possible(u16 bits, int integer_bits) {
    return bits >> 13 == 0 && from(bits).base + kLargestWidthCode <= integer_bits && from(bits).shift < integer_bits;
  }
  static KL_PORTABLE Packing from(u16 bits) { return {bits & 63, bits >> 6 & 63, (bits >> 12 & 1) != 0}; }
  [[nodiscard]] KL_PORTABLE u16 bits() const { return static_cast<u16>(base | shift << 6 | (is_folded ? 1 << 12 : 0)); }

  [[nodiscard]] KL_PORTABLE int code_of(int width) const { return width == 0 ? 0 : greater(width - base, 1); }
  [[nodiscard]] KL_PORTABLE int width_of(int code) const { return code == 0 ? 0 : base + code; }
};

// The residuals start with a 32-bit mask of the lanes that have any, the 16-bit Packing, and each such lane's width
// codes.
constexpr int kResidualHeadBytes = 4 + 2;
constexpr int kWidthCodesBytes = kLaneGroups * kWidthCodeBits / 8;

// The sizes of a body's two parts. `lanes` counts those that hold any exception, or any residual.
KL_PORTABLE int exception_bytes(int lanes, int stored_values, int dtype) {
  return 4 * (1 + lanes) + ((stored_values * bytes_of_dtype(dtype) + 3) & ~3);
}

template <class Integer>
KL_PORTABLE int residual_bytes(int order, int lanes, int group_bytes) {
  return (order != 0 ? int{sizeof(Integer)} : 0) +
         (lanes != 0 ? (kResidualHeadBytes + kWidthCodesBytes * lanes + group_bytes + 3) & ~3 : 0);
}

// An integer with as many bits as the residual needs in two's complement. That of 0 has none.
template <class Integer>
KL_PORTABLE Integer width_bits(Integer residual) {
  return residual ^ residual << 1;
}

// The bias of a stored residual of this width, which keeps it from being negative.
template <class Integer>
KL_PORTABLE Integer residual_offset(int width) {
  return width == 0 ? 0 : Integer{1} << (width - 1);
}

// An encoder tries a tile as an exact one only if steps serve it this badly. It stores one raw that would be larger
// than the second limit, which also lets a chunk of f64 be built in 64 KiB.
KL_PORTABLE bool should_try_exact(int body_bytes, int raw_bytes) { return 4 * body_bytes > 3 * raw_bytes; }
KL_PORTABLE constexpr int most_packed_bytes(int raw_bytes) { return raw_bytes - 1 - raw_bytes / 32; }

}  // namespace kernlet::compressed
