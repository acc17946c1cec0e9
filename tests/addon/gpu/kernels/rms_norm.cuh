// RMS normalization. A block takes one row at a time: it adds up the squares, and then scales the values.
#pragma once

#include "gpu/kernels/arguments.hpp"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels::rms_norm {

using Arguments = NormArguments;

// Gives every thread the block's sum. The order of the additions is fixed, so each run gives the same bits.
template <int kWarps>
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float warp_sums[kWarps];
  value = ptx::shfl_reduce_add(value);
  __syncthreads();  // Every thread has read the sums of the row before.
  if (ptx::lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  float total = 0;
  for (const float sum : warp_sums) total += sum;
  return total;
}

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const Piece& piece = args.piece;
  const i64 length = piece.row_length();
  for (i64 row = blockIdx.x; row < piece.rows(); row += gridDim.x) {
    const StridedRow<T> x = args.x.row<T>(piece, row);
    float squares = 0;
    for (i64 i = threadIdx.x; i < length; i += kTile.threads()) squares += x[i].widen() * x[i].widen();
    squares = block_sum<kTile.warps>(squares);

    float factor = 1 / __fsqrt_rn(squares / static_cast<float>(length) + args.epsilon);
    if (!is_finite(squares)) {
      if (threadIdx.x == 0) report_fault(args.report, kBadRow, piece.row_in_whole(row));
      factor = float_from_bits(kNanBits);
    }

    // A thread writes only the elements that it alone reads, so y may be x.
    const StridedRow<T> weight = args.weight.row<T>(piece, row);
    const StridedRow<T> y = args.y.row<T>(piece, row);
    for (i64 i = threadIdx.x; i < length; i += kTile.threads())
      y[i] = T::from(x[i].widen() * factor * (weight.data != nullptr ? weight[i].widen() : 1));
  }
}

}  // namespace kernlet::kernels::rms_norm
