// Encodes tiles by the rules of docs/reference/stream-format.md, in plain loops for the compiler to vectorize.
#pragma once

#include "core/cpu/compress/tile_residuals.hpp"
#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

// A whole tile in the type that it is computed in. A short one repeats its last value.
template <class Vectors, class Real>
void widen_tile(const ChunkValues& tile, Real* to) {
  if (bytes_of_dtype(tile.dtype) == sizeof(Real)) {
    std::memcpy(to, tile.data, tile.count * sizeof(Real));
  } else if constexpr (sizeof(Real) == sizeof(float)) {
    Conversions<Vectors>::widen(tile.data, tile.dtype, tile.count, to);
  }
  for (int i = tile.count; i < compressed::kTileLength; ++i) to[i] = to[tile.count - 1];
}

template <class Vectors, class Real>
class TileEncoder {
 public:
  TileEncoder(int dtype, const ErrorBound& bound) : quantizer_(dtype, bound.bound, bound.fill) {}

  // The encoder may write past the body's end.
  compressed::TileDescriptor encode(const ChunkValues& tile, u8* body) {
    using compressed::TileKind;
    tile_ = tile;
    const int raw_bytes = tile.raw_bytes();
    const int most_bytes = compressed::most_packed_bytes(raw_bytes);
    const int stepped_bytes = plan_steps() ? exception_bytes() + stepped_.bytes() : INT16_MAX;
    if (!is_fp8(tile.dtype) && compressed::should_try_exact(stepped_bytes, raw_bytes)) {
      plan_exact();
      if (exact_.bytes() < stepped_bytes && exact_.bytes() <= most_bytes) {
        exact_.write(body);
        return {exact_.bytes(), exact_.order(), TileKind::kExact};
      }
    }
    if (stepped_bytes <= most_bytes) {
      stepped_.write(write_exceptions(body));
      return {stepped_bytes, stepped_.order(), kind_};
    }
    store<u32>(body + raw_bytes - sizeof(u32), 0);
    std::memcpy(body, tile.data, size_t{1} * tile.count * bytes_of_dtype(tile.dtype));
    return {raw_bytes, compressed::TileDescriptor::kRawOrder, TileKind::kExact};
  }

 private:
  using Integer = typename Precision<Real>::Integer;
  static constexpr int kLength = compressed::kTileLength;
  static constexpr int kLaneLength = compressed::kLaneLength;

  [[nodiscard]] Integer stored_bits(int index) const {
    const size_t own = std::min(index, tile_.count - 1);
    return bytes_of_dtype(tile_.dtype) == 2 ? load<u16>(tile_.data + 2 * own)
                                            : load<Integer>(tile_.data + sizeof(Integer) * own);
  }

  // A 16-bit type's error needs no test, so most of its tiles take this shorter way. It returns false if there may be
  // exceptions.
  bool take_narrow_steps(const Real* values) {
    const compressed::Quantizer<Real> quantizer = quantizer_;
    if (sizeof(Real) == sizeof(double) || bytes_of_dtype(tile_.dtype) != 2 || quantizer.has_fill) return false;
    Integer* const integers = stepped_.integers();
    Integer largest = 0;
    for (int i = 0; i < kLength; ++i) {
      integers[i] = quantizer.quantize(values[i]).steps;
      largest = std::max(largest, bits_of(magnitude_of(values[i])));
    }
    return real_from_bits(largest) < (quantizer.most_steps - 1) * quantizer.step;
  }

  // Quantizes the tile. Returns false if every value is an exception.
  bool plan_steps() {
    if (quantizer_.step == 0) return false;
    alignas(64) Real values[kLength];
    widen_tile<Vectors>(tile_, values);
    kind_ = compressed::TileKind::kSteps;
    exception_count_ = 0;
    if (!take_narrow_steps(values) && !take_any_steps(values)) return false;
    stepped_.predict(tile_, 0);
    return true;
  }

  bool take_any_steps(const Real* values) {
    alignas(64) Integer is_exception[kLength];
    const compressed::Quantizer<Real> quantizer = quantizer_;
    Integer* const integers = stepped_.integers();
    Integer exceptions = 0;
    for (int i = 0; i < kLength; ++i) {
      const auto [steps, is_accepted] = quantizer.quantize(values[i]);
      integers[i] = steps;
      exceptions += is_exception[i] = is_accepted ? 0 : 1;
    }
    exception_count_ = static_cast<int>(exceptions);
    if (exception_count_ == kLength) return false;
    if (exception_count_ > 0) set_exceptions_aside(is_exception);
    return true;
  }

  // Each exception takes the integer before it, or at the start the first accepted one, so that it widens no group.
  void set_exceptions_aside(const Integer* is_exception) {
    Integer* const integers = stepped_.integers();
    Integer previous = integers[std::find(is_exception, is_exception + kLength, 0) - is_exception];
    const Integer first_bits =
        stored_bits(static_cast<int>(std::find(is_exception, is_exception + kLength, 1) - is_exception));
    bool are_alike = true;
    exception_lanes_ = 0;
    for (int lane = 0; lane < compressed::kTileLanes; ++lane) {
      u32 mask = 0;
      for (int i = 0; i < kLaneLength; ++i) mask |= static_cast<u32>(is_exception[lane * kLaneLength + i]) << i;
      exception_masks_[lane] = mask;
      exception_lanes_ |= u32{mask != 0} << lane;
      for (; mask != 0; mask &= mask - 1) {
        const int index = lane * kLaneLength + std::countr_zero(mask);
        if (index > 0 && is_exception[index - 1] == 0) previous = integers[index - 1];
        integers[index] = previous;
        are_alike &= stored_bits(index) == first_bits;
      }
    }
    kind_ = are_alike ? compressed::TileKind::kStepsAndOneException : compressed::TileKind::kStepsAndExceptions;
  }

  [[nodiscard]] int stored_exceptions() const {
    return kind_ == compressed::TileKind::kStepsAndExceptions ? exception_count_ : 1;
  }

  [[nodiscard]] int exception_bytes() const {
    if (exception_count_ == 0) return 0;
    return compressed::exception_bytes(std::popcount(exception_lanes_), stored_exceptions(), tile_.dtype);
  }

  // Writes the exceptions, and returns their end.
  u8* write_exceptions(u8* to) const {
    u8* const end = to + exception_bytes();
    if (to == end) return end;
    store(to, exception_lanes_);
    u8* value = to + sizeof(u32) * (1 + std::popcount(exception_lanes_));
    int values_left = stored_exceptions();
    for (u32 lanes = exception_lanes_; lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      store(to += sizeof(u32), exception_masks_[lane]);
      for (u32 mask = exception_masks_[lane]; mask != 0 && values_left > 0; mask &= mask - 1, --values_left) {
        store(value, stored_bits(lane * kLaneLength + std::countr_zero(mask)));  // Its high bytes are the padding.
        value += bytes_of_dtype(tile_.dtype);
      }
    }
    return end;
  }

  void plan_exact() {
    Integer* const integers = exact_.integers();
    const int size = bytes_of_dtype(tile_.dtype);
    if (size == 2) {
      std::copy_n(reinterpret_cast<const u16*>(tile_.data), tile_.count, integers);
    } else {
      std::memcpy(integers, tile_.data, tile_.count * sizeof(Integer));
    }
    std::fill(integers + tile_.count, integers + kLength, stored_bits(kLength));
    exact_.predict(tile_, Integer{1} << (8 * size - 1));
  }

  compressed::Quantizer<Real> quantizer_;
  ChunkValues tile_{};
  TileResiduals<Vectors, Real> stepped_;
  TileResiduals<Vectors, Real> exact_;
  compressed::TileKind kind_{};
  int exception_count_ = 0;
  u32 exception_lanes_ = 0;
  u32 exception_masks_[compressed::kTileLanes];
};

}  // namespace kernlet::cpu
