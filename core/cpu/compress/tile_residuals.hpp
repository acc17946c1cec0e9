// Predicts a tile's integers and packs what is left, by the rules of docs/reference/stream-format.md.
#pragma once

#include "core/cpu/compress/bit_packing.hpp"

namespace kernlet::cpu {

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

  // Packs the residuals. It may write past their end.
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
  static constexpr int kHistory = 16;  // Two are used; the rest keep the integers aligned.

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
    return static_cast<int>(std::bit_width(Vectors::Groups::width_bits(residuals)));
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

  alignas(64) Integer history_[kHistory + kLength];
  alignas(64) Integer residuals_[kLength];
  u8 widths_[compressed::kTileGroups];
  compressed::Packing packing_;
  u32 lanes_ = 0;
  int order_ = 0;
  int bytes_ = 0;
};

}  // namespace kernlet::cpu
