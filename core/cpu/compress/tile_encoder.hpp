// Encodes tiles by the rules of docs/stream-format.md, in plain loops for the compiler to vectorize.
#pragma once

#include "core/cpu/compress/bit_packing.hpp"

namespace kernlet::cpu {

// A whole tile in the type that it is computed in. A short one repeats its last value.
template <class Vectors, class Real>
void widen_tile(const ChunkValues& tile, Real* to) {
  if (bytes_of_dtype(tile.dtype) == sizeof(Real)) {
    std::memcpy(to, tile.data, tile.count * sizeof(Real));
  } else if constexpr (sizeof(Real) == sizeof(float)) {
    if (tile.dtype == F16::kDtype) {
      Vectors::widen(reinterpret_cast<const F16*>(tile.data), tile.count, to);
    } else {
      for (int i = 0, count = tile.count; i < count; ++i) to[i] = reinterpret_cast<const Bf16*>(tile.data)[i].widen();
    }
  }
  for (int i = tile.count; i < compressed::kTileLength; ++i) to[i] = to[tile.count - 1];
}

// A tile's integers, and their prediction.
template <class Vectors, class Real>
class TileResiduals {
 public:
  using Integer = typename Precision<Real>::Integer;

  Integer* integers() { return &history_[kHistory]; }
  [[nodiscard]] int order() const { return order_; }
  [[nodiscard]] int bytes() const { return bytes_; }

  // `sign` is the sign bit if the integers are bit patterns, and otherwise 0.
  void predict(const ChunkValues& tile, Integer sign) {
    narrow_integers(sign);
    history_[kHistory - 2] = history_[kHistory - 1] = integers()[0];
    choose_order();
    if (order_ == 0) find_residuals<0>();
    if (order_ == 1) find_residuals<1>();
    if (order_ == 2) find_residuals<2>();
    find_widths(tile);
  }

  // It may write past its end.
  void write(u8* to) const {
    u8* const end = to + bytes_;
    if (order_ != 0) {
      store(to, history_[kHistory]);
      to += sizeof(Integer);
    }
    if (lanes_ == 0) return;
    store(to, lanes_);
    store(to + sizeof(lanes_), packing_.bits());
    to += sizeof(lanes_) + sizeof(u16);
    u8* groups = to + sizeof(u16) * std::popcount(lanes_);
    for (u32 left = lanes_; left != 0; left &= left - 1, to += sizeof(u16)) {
      const int first = std::countr_zero(left) * compressed::kLaneGroups;
      int codes = 0;
      for (int i = 0; i < compressed::kLaneGroups; ++i) {
        const int width = widths_[first + i];
        codes |= packing_.code_of(width) << compressed::kWidthCodeBits * i;
        BitPacking<Vectors, Integer>::pack(residuals_ + int64_t{first + i} * kGroup, width, groups);
        groups += width;
      }
      store(to, static_cast<u16>(codes));
    }
    std::fill(groups, end, 0);
  }

 private:
  static constexpr int kLength = compressed::kTileLength;
  static constexpr int kGroup = compressed::kGroupLength;
  static constexpr int kHistory = 8;  // Two are used; the rest keep the integers aligned.

  void narrow_integers(Integer sign) {
    Integer* const values = integers();
    Integer in_any = 0;
    Integer in_all = ~Integer{0};
    for (int i = 0; i < kLength; ++i) {
      in_any |= values[i];
      in_all &= values[i];
    }
    packing_ = {};
    if (in_any == in_all) return;
    const int shift = packing_.shift = std::countr_zero(in_any);
    packing_.is_folded = ((in_any ^ in_all) & sign) != 0;
    if (packing_.is_folded) {
      for (int i = 0; i < kLength; ++i)
        values[i] = (values[i] & ~sign) >> shift << 1 | ((values[i] & sign) != 0 ? 1 : 0);
    } else if (shift != 0) {
      for (int i = 0; i < kLength; ++i) values[i] = static_cast<typename Precision<Real>::Signed>(values[i]) >> shift;
    }
  }

  template <int kOrder>
  static Integer residual(const Integer* at) {
    if constexpr (kOrder == 0) return at[0];
    if constexpr (kOrder == 1) return at[0] - at[-1];
    return at[0] - 2 * at[-1] + at[-2];
  }

  static int width_of(const Integer* residuals) {
    return static_cast<int>(std::bit_width(Vectors::width_bits(residuals)));
  }

  template <int kOrder>
  int sampled_cost() {
    int cost = 0;
    for (int first = compressed::kSampledGroup * kGroup; first < kLength; first += compressed::kLaneLength) {
      Integer group[kGroup];
      for (int i = 0; i < kGroup; ++i) group[i] = residual<kOrder>(integers() + first + i);
      cost += width_of(group);
    }
    return cost;
  }

  void choose_order() {
    const int costs[] = {sampled_cost<0>(), sampled_cost<1>(), sampled_cost<2>()};
    order_ = static_cast<int>(std::ranges::min_element(costs) - costs);
  }

  template <int kOrder>
  void find_residuals() {
    for (int i = 0; i < kLength; ++i) residuals_[i] = residual<kOrder>(&history_[kHistory + i]);
  }

  void find_widths(const ChunkValues& tile) {
    const int64_t bytes_per_group = int64_t{kGroup} * bytes_of_dtype(tile.dtype);
    const u8* const next_tile = tile.data + bytes_per_group * compressed::kTileGroups;
    for (int group = 0; group < compressed::kTileGroups; ++group) {
      // Spread over this loop, the next tile's bytes arrive while there is other work.
      __builtin_prefetch(next_tile + group * bytes_per_group);
      widths_[group] = width_of(residuals_ + int64_t{group} * kGroup);
    }
    u8 widest = 0;
    for (const u8 width : widths_) widest = std::max(widest, width);
    packing_.base = std::max(widest - compressed::kLargestWidthCode, 0);
    const auto narrowest = static_cast<u8>(packing_.width_of(1));
    int group_bytes = 0;
    for (u8& width : widths_) {
      width = width == 0 ? width : std::max(width, narrowest);
      group_bytes += width;
    }
    lanes_ = 0;
    for (int lane = 0; lane < compressed::kTileLanes; ++lane) {
      lanes_ |= u32{load<u32>(widths_ + int64_t{lane} * compressed::kLaneGroups) != 0} << lane;
    }
    bytes_ = compressed::residual_bytes<Integer>(order_, std::popcount(lanes_), group_bytes);
  }

  alignas(32) Integer history_[kHistory + kLength];
  alignas(32) Integer residuals_[kLength];
  u8 widths_[compressed::kTileGroups];
  compressed::Packing packing_;
  u32 lanes_ = 0;
  int order_ = 0;
  int bytes_ = 0;
};

template <class Vectors, class Real>
class TileEncoder {
 public:
  TileEncoder(int dtype, const ErrorBound& bound) : quantizer_(dtype, bound.bound, bound.fill) {}

  // It may write past the body's end.
  compressed::TileDescriptor encode(const ChunkValues& tile, u8* body) {
    using compressed::TileKind;
    tile_ = tile;
    const int raw_bytes = tile.raw_bytes();
    const int most_bytes = compressed::most_packed_bytes(raw_bytes);
    const int stepped_bytes = plan_steps() ? exception_bytes() + stepped_.bytes() : INT16_MAX;
    if (compressed::should_try_exact(stepped_bytes, raw_bytes)) {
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

  // False if no value can be given in steps.
  bool plan_steps() {
    if (quantizer_.step == 0) return false;
    alignas(32) Real values[kLength];
    alignas(32) Integer is_exception[kLength];
    widen_tile<Vectors>(tile_, values);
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
    kind_ = compressed::TileKind::kSteps;
    if (exception_count_ > 0) set_exceptions_aside(is_exception);
    stepped_.predict(tile_, 0);
    return true;
  }

  // Each takes the integer before it, or at the start the first accepted one, so that it widens no group.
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

  // Gives their end.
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
