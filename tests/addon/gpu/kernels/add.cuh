// y = x + alpha * b, in a grid-stride loop over the elements. A thread reads an element before it writes it, so y may
// be x.
#pragma once

#include "gpu/kernels/arguments.hpp"

namespace kernlet::kernels::add {

using Arguments = AddArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const Piece& piece = args.piece;
  const i64 count = piece.rows() * piece.row_length();
  for (i64 i = i64{blockIdx.x} * kTile.threads() + threadIdx.x; i < count; i += i64{gridDim.x} * kTile.threads()) {
    const i64 row = i / piece.row_length();
    const i64 column = i % piece.row_length();
    const float x = args.x.row<T>(piece, row)[column].widen();
    const float b = args.b.row<T>(piece, row)[column].widen();
    args.y.row<T>(piece, row)[column] = T::from(x + args.alpha * b);
  }
}

}  // namespace kernlet::kernels::add
