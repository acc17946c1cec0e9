#include "core/runtime/planner.hpp"

#include <algorithm>

#include "core/formats/numbers.hpp"

namespace kernlet {

namespace {

// The lengths that an axis may be cut to, from the whole down to one step, each about half the one before.
std::vector<int64_t> lengths_for(const Axis& axis) {
  std::vector<int64_t> lengths = {axis.length};
  while (lengths.back() > axis.step) lengths.push_back(round_up(divide_up<int64_t>(lengths.back(), 2), axis.step));
  return lengths;
}

}  // namespace

// An operand that spans only one axis is read again for each cut of the other, so the fewest pieces also move the
// least.
Piece choose_first_piece(const Axes& axes, int64_t budget, const Cost& cost) {
  const std::vector<int64_t> outer_lengths = lengths_for(axes[0]);
  const std::vector<int64_t> inner_lengths = lengths_for(axes[1]);
  Piece best = finest_piece(axes);
  std::pair<int64_t, int64_t> best_rank{INT64_MAX, INT64_MAX};  // Pieces, then bytes.
  for (const int64_t outer : outer_lengths) {
    for (const int64_t inner : inner_lengths) {
      const int64_t pieces = divide_up(axes[0].length, outer) * divide_up(axes[1].length, inner);
      if (pieces > best_rank.first) break;
      const Piece piece = {Range{0, outer}, Range{0, inner}};
      const std::pair rank{pieces, cost(piece)};
      if (rank.second > budget || rank >= best_rank) continue;
      best = piece;
      best_rank = rank;
    }
  }
  return best;
}

Piece finest_piece(const Axes& axes) {
  return {Range{0, std::min(axes[0].step, axes[0].length)}, Range{0, std::min(axes[1].step, axes[1].length)}};
}

Piece last_piece(const Axes& axes, const Piece& first) {
  const auto last = [&](size_t axis) {
    return Range{(axes[axis].length - 1) / first[axis].length() * first[axis].length(), axes[axis].length};
  };
  return {last(0), last(1)};
}

void for_each_piece(const Axes& axes, const Piece& first, const std::function<void(const Piece&)>& visit) {
  for (int64_t outer = 0; outer < axes[0].length; outer += first[0].length()) {
    for (int64_t inner = 0; inner < axes[1].length; inner += first[1].length()) {
      visit({Range{outer, std::min(outer + first[0].length(), axes[0].length)},
             Range{inner, std::min(inner + first[1].length(), axes[1].length)}});
    }
  }
}

}  // namespace kernlet
