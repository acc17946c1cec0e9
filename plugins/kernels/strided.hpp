// The operands of an add-on's operation as its kernels see them: four axes, with any strides. A row is what lies along
// the last axis. plugins/host/strided.hpp makes these from a job.
#pragma once

#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

constexpr int kAxes = 4;
constexpr int kLastAxis = kAxes - 1;

// The piece of the work that a launch does. The core may have cut the call into several.
struct Piece {
  i64 first[kAxes];
  i64 count[kAxes];
  i64 whole[kAxes];

  [[nodiscard]] KL_PORTABLE i64 rows() const { return count[0] * count[1] * count[2]; }
  [[nodiscard]] KL_PORTABLE i64 row_length() const { return count[kLastAxis]; }

  // The number that a row of the piece has in the whole call, as a fault must report it.
  [[nodiscard]] KL_PORTABLE i64 row_in_whole(i64 row) const {
    const i64 matrix = row / count[2];
    return ((first[0] + matrix / count[1]) * whole[1] + first[1] + matrix % count[1]) * whole[2] + first[2] +
           row % count[2];
  }
};

template <class T>
struct StridedRow {
  T* data;
  i64 stride;

  KL_PORTABLE T& operator[](i64 index) const { return data[index * stride]; }
};

struct Strided {
  void* data;          // Null if the operand is absent.
  i64 strides[kAxes];  // In values. An axis that is broadcast has 0.

  template <class T>
  [[nodiscard]] KL_PORTABLE StridedRow<T> row(const Piece& piece, i64 index) const {
    const i64 matrix = index / piece.count[2];
    const i64 offset = matrix / piece.count[1] * strides[0] + matrix % piece.count[1] * strides[1] +
                       index % piece.count[2] * strides[2];
    return {static_cast<T*>(data) + offset, strides[kLastAxis]};
  }
};

}  // namespace kernlet::kernels
