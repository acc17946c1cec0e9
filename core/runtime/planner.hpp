// Cuts work into pieces. An operation says where it may be cut; the planner decides where it is.
#pragma once

#include <array>
#include <functional>

#include "core/runtime/operand.hpp"

namespace kernlet {

struct Axis {
  int64_t length = 1;
  int64_t step = 1;  // Pieces start at multiples of this.
};

using Axes = std::array<Axis, 2>;
using Piece = std::array<Range, 2>;

// The bytes that a cut needs, given its first piece.
using Cost = std::function<int64_t(const Piece&)>;

// One backend operation over a space of up to two axes.
struct Step {
  const char* operation;
  Axes axes;
  // The operands of a piece, as views of the caller's memory. No piece's buffers are larger than the first piece's.
  std::function<Operands(const Piece&)> operands;
  int64_t origin = 0;  // Where the first axis starts, if the step is itself a part of the caller's tensor.
  int64_t second_origin = 0;
  int64_t second_length = 0;  // Of the caller's second axis, if the backend must know it.
  const void* options = nullptr;
  // In place of those, if each piece has its own. They need last only until it is called again.
  std::function<const void*(const Piece&)> options_of = {};
  // In a staged call it runs when a piece has been queued, with the operands as they are on the device.
  std::function<void(const Operands&)> collect = {};
  // For scratch that no cut makes smaller: changes the options so that the backend asks for less. False if it cannot.
  std::function<bool()> shrink = {};
};

inline Piece whole_of(const Axes& axes) { return {Range{0, axes[0].length}, Range{0, axes[1].length}}; }

// The first piece of the cut with the fewest pieces that cost at most `budget`, or of the finest if there is none.
Piece choose_first_piece(const Axes& axes, int64_t budget, const Cost& cost);

Piece finest_piece(const Axes& axes);
Piece last_piece(const Axes& axes, const Piece& first);

// Visits the pieces of that cut, with the second axis varying fastest.
void for_each_piece(const Axes& axes, const Piece& first, const std::function<void(const Piece&)>& visit);

}  // namespace kernlet
