#include "core/runtime/planner.hpp"

#include <algorithm>
#include <optional>

#include "core/formats/numbers.hpp"

namespace kernlet {

Piece choose_first_piece(const Axes& axes, int64_t budget, const std::function<int64_t(const Piece&)>& cost) {
  Piece piece = {Range{0, axes[0].length}, Range{0, axes[1].length}};
  while (cost(piece) > budget) {
    // Halve the axis that saves the most.
    std::optional<Piece> best;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (piece[axis].end <= axes[axis].step) continue;
      Piece halved = piece;
      halved[axis].end = round_up(divide_up<int64_t>(piece[axis].end, 2), axes[axis].step);
      if (!best || cost(halved) < cost(*best)) best = halved;
    }
    if (!best) break;
    piece = *best;
  }
  return piece;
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
