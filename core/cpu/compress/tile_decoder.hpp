// Decodes tiles. Whatever a body holds, nothing outside it and the tile's values is touched.
#pragma once

#include "core/cpu/compress/bit_packing.hpp"
#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class Vectors, class Real>
class TileDecoder {
 public:
  explicit TileDecoder(double step) : step_(static_cast<Real>(step)) {}

  // The descriptor is a possible one. Returns false if the body is malformed.
  bool decode(const compressed::TileDescriptor& descriptor, const u8* body, const ChunkValues& tile) {
    const int bytes = descriptor.body_bytes;
    if (tile.count == 0) return true;
    if (descriptor.order == compressed::TileDescriptor::kRawOrder) {
      std::memcpy(tile.data, body, size_t{1} * tile.count * bytes_of_dtype(tile.dtype));
      return true;
    }
    std::memcpy(body_, body, bytes);
    std::memset(body_ + bytes, 0, kOverrun);
    const int skipped = descriptor.has_exceptions() ? measure_exceptions(descriptor.kind, tile.dtype) : 0;
    if (skipped > bytes || !read_integers(body_ + skipped, bytes - skipped, descriptor.order, tile)) return false;
    if (descriptor.kind == compressed::TileKind::kExact) {
      write_exact(tile);
      return true;
    }
    if (packing_.is_folded) return false;
    write_steps(tile);
    if (descriptor.has_exceptions()) write_exceptions(descriptor.kind, tile);
    return true;
  }

 private:
  using Integer = typename Precision<Real>::Integer;
  static constexpr int kLength = compressed::kTileLength;
  static constexpr int kLaneLength = compressed::kLaneLength;
  static constexpr int kBits = 8 * sizeof(Integer);
  // Masks and width codes are read before the body is known to hold them.
  static constexpr int kOverrun = sizeof(u32) * (1 + compressed::kTileLanes);

  [[nodiscard]] int measure_exceptions(compressed::TileKind kind, int dtype) const {
    const int lanes = std::popcount(load<u32>(body_));
    int count = 0;
    for (int i = 1; i <= lanes; ++i) count += std::popcount(load<u32>(body_ + sizeof(u32) * i));
    return compressed::exception_bytes(lanes, kind == compressed::TileKind::kStepsAndExceptions ? count : 1, dtype);
  }

  bool read_integers(const u8* from, int bytes, int order, const ChunkValues& tile) {
    const int anchor_bytes = compressed::residual_bytes<Integer>(order, 0, 0);
    const Integer anchor = order != 0 ? load<Integer>(from) : 0;
    const bool is_constant = bytes == anchor_bytes;
    from += anchor_bytes;
    const u32 lanes = is_constant ? 0 : load<u32>(from);
    const u16 packing = is_constant ? 0 : load<u16>(from + sizeof(lanes));
    packing_ = compressed::Packing::from(packing);
    const u8* codes = from + sizeof(lanes) + sizeof(packing);

    u8 widths[compressed::kTileGroups];
    const int groups = std::popcount(lanes) * compressed::kLaneGroups;
    const compressed::Packing own = packing_;
    for (i64 pair = 0; pair < groups / 2; ++pair) {
      widths[2 * pair] = own.width_of(codes[pair] & compressed::kLargestWidthCode);
      widths[2 * pair + 1] = own.width_of(codes[pair] >> compressed::kWidthCodeBits);
    }
    int group_bytes = 0;
    for (int i = 0; i < groups; ++i) group_bytes += widths[i];
    if (!compressed::Packing::is_possible(packing, kBits) ||
        compressed::residual_bytes<Integer>(order, std::popcount(lanes), group_bytes) != bytes) {
      return false;
    }
    if (is_constant) {
      std::fill_n(integers_, kLength, anchor);
    } else {
      unpack_lanes(codes + groups / 2, lanes, widths, tile);
      add_up(order, anchor);
    }
    return true;
  }

  // A vector holds too few 64-bit integers to pay for two passes.
  void add_up(int order, Integer anchor) {
    if (sizeof(Integer) == sizeof(u64) && order == 2) {
      Integer slope = 0;
#pragma GCC unroll 8
      for (Integer& integer : integers_) integer = anchor += slope += integer;
      return;
    }
    for (int left = order; left > 0; --left) Vectors::Groups::add_up(integers_, kLength, left == 1 ? anchor : 0);
  }

  // This also prefetches the lines that the tile will be written to.
  void unpack_lanes(const u8* from, u32 lanes, const u8* widths, const ChunkValues& tile) {
    const int lane_bytes = tile.count == kLength ? kLaneLength * bytes_of_dtype(tile.dtype) : 0;
    const u8* target = tile.data;
    for (Integer* lane = integers_; lane < integers_ + kLength; lane += kLaneLength, lanes >>= 1) {
      prefetch_bytes(target, lane_bytes);
      target += lane_bytes;
      if ((lanes & 1) == 0) {
        std::fill_n(lane, kLaneLength, 0);
        continue;
      }
      for (int first = 0; first < kLaneLength; first += compressed::kGroupLength, from += *widths++) {
        BitPacking<Vectors, Integer>::unpack(from, *widths, lane + first);
      }
    }
  }

  void write_exact(const ChunkValues& tile) {
    const int size = bytes_of_dtype(tile.dtype);
    const int shift = packing_.shift;
    if (packing_.is_folded) {
      for (Integer& integer : integers_) integer = integer >> 1 << shift | (integer & 1) << (8 * size - 1);
    } else {
      for (Integer& integer : integers_) integer <<= shift;
    }
    if (size == 2) {
      std::copy_n(integers_, tile.count, reinterpret_cast<u16*>(tile.data));
    } else {
      std::memcpy(tile.data, integers_, tile.count * sizeof(Integer));
    }
  }

  void write_steps(const ChunkValues& tile) const {
    const bool is_narrow = bytes_of_dtype(tile.dtype) == 2;
    const int count = tile.count;
    const int shift = packing_.shift;
    const Real step = step_;
    alignas(64) Real wide[kLength];
    Real* const values = is_narrow ? wide : reinterpret_cast<Real*>(tile.data);
    for (int i = 0; i < count; ++i) values[i] = compressed::Quantizer<Real>::restore(integers_[i] << shift, step);
    if constexpr (sizeof(Real) == sizeof(float)) {
      if (tile.dtype == F16::kDtype) Conversions<Vectors>::narrow(wide, count, tile.data, tile.dtype);
      if (tile.dtype != Bf16::kDtype) return;
      u16* const halves = reinterpret_cast<u16*>(tile.data);
      for (int i = 0; i < count; ++i) halves[i] = bits_of(wide[i]) >> 16;  // The other bits are zeros.
    }
  }

  void write_exceptions(compressed::TileKind kind, const ChunkValues& tile) const {
    const size_t size = bytes_of_dtype(tile.dtype);
    const size_t stride = kind == compressed::TileKind::kStepsAndExceptions ? size : 0;
    u32 lanes = load<u32>(body_);
    const u8* value = body_ + sizeof(u32) * (1 + std::popcount(lanes));
    for (const u8* masks = body_; lanes != 0; lanes &= lanes - 1) {
      for (u32 mask = load<u32>(masks += sizeof(u32)); mask != 0; mask &= mask - 1, value += stride) {
        const int index = std::countr_zero(lanes) * kLaneLength + std::countr_zero(mask);
        if (index >= tile.count) return;
        if (size == 2) {
          store(tile.data + index * size, load<u16>(value));
        } else {
          store(tile.data + index * size, load<Integer>(value));
        }
      }
    }
  }

  Real step_;
  compressed::Packing packing_;
  alignas(64) Integer integers_[kLength];
  u8 body_[sizeof(integers_) + kOverrun];
};

}  // namespace kernlet::cpu
