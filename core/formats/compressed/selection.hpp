// The values of a stream that a decoder is asked for: a range in row-major order, or a box.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"

namespace kernlet::compressed {

constexpr int kMostAxes = 8;

// The output takes `count` values from `first` on. They are counted in the box, or without one in the whole array.
struct Selection {
  // Neighbours in the array that are also neighbours in the output, from `place` on. If that is negative, none of them
  // is wanted.
  struct Run {
    i64 place;
    i64 length;
  };

  i64 first;
  i64 count;
  i64 rank;  // 0 without a box.
  i64 shape[kMostAxes];
  i64 starts[kMostAxes];
  i64 lengths[kMostAxes];

  static KL_PORTABLE Selection range(i64 first, i64 count) { return {first, count, 0, {}, {}, {}}; }

  [[nodiscard]] KL_PORTABLE bool is_box() const { return rank != 0; }

  // The index in the array of a value of the box.
  [[nodiscard]] KL_PORTABLE i64 index_of(i64 in_box) const { return is_box() ? index_by_axes(in_box) : in_box; }
  [[nodiscard]] KL_OUT_OF_LINE i64 index_by_axes(i64 in_box) const {
    i64 index = 0;
    KL_NO_UNROLL
    for (i64 axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
      index += (starts[axis] + in_box % lengths[axis]) * stride;
      in_box /= lengths[axis];
    }
    return index;
  }

  // These two bound the wanted values' indices.
  [[nodiscard]] KL_PORTABLE i64 begin() const { return count == 0 && is_box() ? 0 : index_of(first); }
  [[nodiscard]] KL_PORTABLE i64 end() const { return count == 0 ? begin() : index_of(first + count - 1) + 1; }

  // The run that starts at an index of the array, and has no more than `most` values.
  [[nodiscard]] KL_PORTABLE Run run_at(i64 index, i64 most) const {
    i64 in_box = is_box() ? 0 : index;
    KL_NO_UNROLL
    for (i64 axis = rank - 1, stride = 1; axis >= 0; stride *= lengths[axis--]) {
      const i64 outer = index / shape[axis];
      const i64 along = index - outer * shape[axis] - starts[axis];
      if (axis == rank - 1)
        most = lesser(most,
                      (along < 0 ? 0 : (along < lengths[axis] ? lengths[axis] : shape[axis] - starts[axis])) - along);
      if (along < 0 || along >= lengths[axis]) return {-1, most};
      in_box += along * stride;
      index = outer;
    }
    const i64 place = in_box - first;
    if (place < 0) return {-1, lesser(most, -place)};
    return place < count ? Run{place, lesser(most, count - place)} : Run{-1, most};
  }

  // Calls `visit(offset, run)` for the wanted runs among `length` values of the array.
  template <class Visit>
  KL_PORTABLE void for_each_run(i64 index, i64 length, const Visit& visit) const {
    for (i64 offset = 0; offset < length;) {
      const Run run = run_at(index + offset, length - offset);
      if (run.place >= 0) visit(offset, run);
      offset += run.length;
    }
  }
};

}  // namespace kernlet::compressed
