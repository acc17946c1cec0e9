// Finds LLM.int8's columns of outliers, as a mask of 32 columns in each word. A thread looks at one run of one
// token. The first launch overwrites the masks, so they need no clearing: there, neighbouring lanes reduce a word
// over the tokens.
#pragma once

#include "core/formats/row_int8.hpp"
#include "plugins/families/quantize/kernels/input.cuh"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels::find_outliers {

using Arguments = QuantizeArguments;

template <class Arch, class Format, class T, QuantizeTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  ptx::griddep_wait<Arch>();
  const i64 item = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  const i64 row = a.overwrites_outliers ? item % kFirstLaunchTokens : item / a.row_runs;
  const i64 run = a.overwrites_outliers ? item / kFirstLaunchTokens : item - row * a.row_runs;
  u32 found = 0;
  if (row < a.q.rows && run < a.row_runs) {
    RunValues values;
    load_values(a.x, a.x_dtype, row * a.x_stride + run * kRunLength,
                static_cast<int>(lesser<i64>(a.q.columns - run * kRunLength, kRunLength)), values);
    found = InputInt8::outliers_in(values, a.threshold);
  }
  if (a.overwrites_outliers) {
#pragma unroll
    for (int distance = 1; distance < kFirstLaunchTokens; distance *= 2)
      found |= __shfl_xor_sync(ptx::kFullMask, found, distance);
    if (row == 0 && run < a.row_runs) a.outliers[run] = found;
  } else if (found != 0 && (found & ~__ldcg(a.outliers + run)) != 0) {
    // Most tokens have their outliers in the same few columns, and atomics on one word are serialized.
    atomicOr(a.outliers + run, found);
  }
}

}  // namespace kernlet::kernels::find_outliers
