#include "core/runtime/planner.hpp"

#include <algorithm>
#include <span>

#include "core/formats/numbers.hpp"

namespace kernlet {
namespace {

template <class RangeOf>
Piece piece_of(const RangeOf& range_of) {
  Piece piece;
  for (size_t axis = 0; axis < piece.size(); ++axis) piece[axis] = range_of(axis);
  return piece;
}

// Tries each axis at lengths from the whole down to one step, each about half the one before. An operand that spans
// only some axes is read again for each cut of the others, so the fewest pieces also move the least.
class CutSearch {
 public:
  CutSearch(const Axes& axes, int64_t budget, const Cost& cost)
      : axes_(axes), budget_(budget), cost_(cost), best_(finest_piece(axes)) {
    try_from(0, best_, 1);
  }

  [[nodiscard]] const Piece& best() const { return best_; }

 private:
  // `piece` is at its finest from `index` on, and the axes before that make `pieces`.
  void try_from(size_t index, Piece piece, int64_t pieces) {  // NOLINT(misc-no-recursion)
    if (index == axes_.size()) {
      const std::pair rank{pieces, cost_(piece)};
      if (rank.second > budget_ || rank >= best_rank_) return;
      best_ = piece;
      best_rank_ = rank;
      return;
    }
    // A smaller piece can cost more, so this shortcut is kept for the searches that would take too long without it.
    const auto cuttable = std::ranges::count_if(std::span(axes_).subspan(index),
                                                [](const Axis& each) { return each.length > each.step; });
    if (index > 0 && cuttable > 1 && cost_(piece) > budget_) return;
    const Axis& axis = axes_[index];
    for (int64_t length = axis.length;; length = round_up(divide_up<int64_t>(length, 2), axis.step)) {
      const int64_t all = pieces * divide_up(axis.length, length);
      if (all > best_rank_.first) return;
      piece[index] = {0, length};
      Piece own = piece;
      size_t next = index + 1;
      for (; axis.is_cut_first && length > axis.step && next < axes_.size(); ++next)
        own[next] = {0, axes_[next].length};
      try_from(next, own, all);
      if (length <= axis.step) return;
    }
  }

  const Axes& axes_;
  int64_t budget_;
  const Cost& cost_;
  Piece best_;
  std::pair<int64_t, int64_t> best_rank_{INT64_MAX, INT64_MAX};  // Pieces, then bytes.
};

}  // namespace

Piece whole_of(const Axes& axes) {
  return piece_of([&](size_t axis) { return Range{0, axes[axis].length}; });
}

Piece finest_piece(const Axes& axes) {
  return piece_of([&](size_t axis) { return Range{0, std::min(axes[axis].step, axes[axis].length)}; });
}

Piece last_piece(const Axes& axes, const Piece& first) {
  return piece_of([&](size_t axis) {
    return Range{(axes[axis].length - 1) / first[axis].length() * first[axis].length(), axes[axis].length};
  });
}

int64_t size_of(const Piece& piece) {
  int64_t size = 1;
  for (const Range& range : piece) size *= range.length();
  return size;
}

Piece choose_first_piece(const Axes& axes, int64_t budget, const Cost& cost) {
  return CutSearch(axes, budget, cost).best();
}

void for_each_piece(const Axes& axes, const Piece& first, const std::function<void(const Piece&)>& visit) {
  for (Piece piece = first;;) {
    visit(piece);
    int axis = KL_MAX_AXES - 1;
    for (; axis >= 0 && piece[axis].end == axes[axis].length; --axis) piece[axis] = first[axis];
    if (axis < 0) return;
    piece[axis] = {piece[axis].end, std::min(piece[axis].end + first[axis].length(), axes[axis].length)};
  }
}

void for_each_shape(const Axes& axes, const Piece& first, const std::function<void(const Piece&)>& visit) {
  const Piece last = last_piece(axes, first);
  unsigned cut_axes = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) cut_axes |= (first[axis] != last[axis] ? 1U : 0U) << axis;
  for (unsigned at_end = 0; at_end <= cut_axes; ++at_end) {
    if ((at_end & ~cut_axes) != 0) continue;
    visit(piece_of([&](size_t axis) { return (at_end >> axis & 1) != 0 ? last[axis] : first[axis]; }));
  }
}

}  // namespace kernlet
