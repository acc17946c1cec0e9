// Cuts work into pieces. An operation says where it may be cut; the planner decides where it is.
#pragma once

#include <array>
#include <functional>

#include "core/runtime/operand.hpp"

namespace kernlet {

struct Axis {
  int64_t length = 1;
  int64_t step = 1;  // Pieces start at multiples of this.
  // If the step is itself a part of the caller's axis: where that part starts, and the length of the whole.
  int64_t origin = 0;
  int64_t whole = origin + length;
  // Later axes are cut only once this one is at its step, so that the pieces are in row-major order.
  bool is_cut_first = false;
};

using Axes = std::array<Axis, KL_MAX_AXES>;
using Piece = std::array<Range, KL_MAX_AXES>;

// The bytes that a cut needs, given its first piece.
using Cost = std::function<int64_t(const Piece&)>;

// An operation's options struct, which a plan copies.
struct OptionsView {
  OptionsView() = default;
  OptionsView(const void* data, size_t bytes) : data(data), bytes(bytes) {}
  template <class Options>
  OptionsView(const Options* options) : OptionsView(options, sizeof(Options)) {}  // NOLINT(*-explicit-*)

  const void* data = nullptr;
  size_t bytes = 0;
};

// One backend operation over a space of up to four axes.
struct Step {
  const char* operation;
  Axes axes;
  // The operands of a piece, as views of the caller's memory. No piece's buffers are larger than the first piece's.
  std::function<Operands(const Piece&)> operands;
  OptionsView options = {};
  // In place of those, if each piece has its own. They need last only until it is called again.
  std::function<OptionsView(const Piece&)> options_of = {};
  // In a staged call it runs when a piece has been queued, with the operands as they are on the device.
  std::function<void(const Operands&)> collect = {};
  // For scratch that no cut makes smaller: changes the options so that the backend asks for less. False if it cannot.
  std::function<bool()> shrink = {};
  // The multiply-adds for each element of the space, for an operation that can run for seconds.
  int64_t depth = 0;
  // If it gains from larger pieces than usual: the most scratch for one, whoever gives it.
  int64_t most_scratch = 0;
};

Piece whole_of(const Axes& axes);
Piece finest_piece(const Axes& axes);
Piece last_piece(const Axes& axes, const Piece& first);
int64_t size_of(const Piece& piece);

// The first piece of the cut with the fewest pieces that cost at most `budget`, or of the finest if there is none.
Piece choose_first_piece(const Axes& axes, int64_t budget, const Cost& cost);

// Visits the pieces of that cut, with the last axis varying fastest.
void for_each_piece(const Axes& axes, const Piece& first, const std::function<void(const Piece&)>& visit);

// Visits a piece of each shape that the cut has: along each axis, only the last piece may be shorter.
void for_each_shape(const Axes& axes, const Piece& first, const std::function<void(const Piece&)>& visit);

}  // namespace kernlet
