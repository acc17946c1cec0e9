// An add-on's job, as arguments for its kernels.
#pragma once

#include "plugins/host/operations.hpp"
#include "plugins/kernels/strided.hpp"

namespace kernlet::plugin {

static_assert(kernels::kAxes == KL_MAX_AXES);

inline kernels::Piece piece_of(const Job& job) {
  kernels::Piece piece{};
  for (int axis = 0; axis < kernels::kAxes; ++axis) {
    piece.first[axis] = job.axis(axis).first;
    piece.count[axis] = job.axis(axis).count;
    piece.whole[axis] = job.axis(axis).whole;
  }
  return piece;
}

inline kernels::Strided strided_of(const kl_tensor& tensor) {
  kernels::Strided strided{};
  if (tensor.dtype == 0) return strided;
  strided.data = tensor.data;
  std::copy_n(tensor.strides, kernels::kAxes, strided.strides);
  return strided;
}

}  // namespace kernlet::plugin
