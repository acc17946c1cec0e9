#include "core/runtime/planner.hpp"

#include <algorithm>

#include "core/formats/numbers.hpp"

namespace kernlet {

Piece choose_first_piece(const Axes& axes, int64_t budget, const Cost& cost) {
  Piece piece = whole_of(axes);
  while (cost(piece) > budget && !is_finest(axes, piece)) {
    // Halve the axis that saves the most.
    Piece best = piece;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (piece[axis].end <= axes[axis].step) continue;
      Piece halved = piece;
      halved[axis].end = round_up(divide_up<int64_t>(piece[axis].end, 2), axes[axis].step);
      if (best == piece || cost(halved) < cost(best)) best = halved;
    }
    piece = best;
  }
  return piece;
}

bool is_finest(const Axes& axes, const Piece& first) {
  return first[0].end <= axes[0].step && first[1].end <= axes[1].step;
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
