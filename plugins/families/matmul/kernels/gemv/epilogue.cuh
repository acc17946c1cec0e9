// The warps of matmul_gemv leave partial sums in shared memory, which the block adds in a fixed order.
#pragma once

#include "plugins/families/matmul/kernels/gemv/work.cuh"

namespace kernlet::kernels {

// The partial sums are floats, indexed by slab, token, slice and row.
__device__ __forceinline__ u32 partials_of(const GemvArguments& args, u32 slab, u32 token) {
  return (slab * args.item_tokens + token) * args.k_slices * kMmaRows;
}

// A quad adds up its four runs. Its even lanes end with the upper row's sum, and its odd lanes with the lower row's.
template <int kTokens>
__device__ __forceinline__ void store_partials(const GemvArguments& args, const float2 (&acc)[kTokens], int tokens,
                                               int slab, int slice, float* partials) {
  const u32 lane = threadIdx.x % kWarpSize;
  const bool is_odd = lane % 2 != 0;
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    if (token > 0 && token >= tokens) break;
    float sum = (is_odd ? acc[token].y : acc[token].x) +
                __shfl_xor_sync(ptx::kFullMask, is_odd ? acc[token].x : acc[token].y, 1);
    sum += __shfl_xor_sync(ptx::kFullMask, sum, 2);
    if (lane % 4 < 2) partials[partials_of(args, slab, token) + slice * kMmaRows + lane / 4 + lane % 2 * 8] = sum;
  }
}

// The product of one of the block's rows, with its bias. `second` is 1 for a gate's second matrix. Whole warps must
// call it.
__device__ __forceinline__ float product_of(const GemvArguments& args, const GemvWork& work, const float* partials,
                                            u32 second, u32 token, u32 row) {
  const float* own = partials + partials_of(args, second * work.matrix_slabs + row / kMmaRows, token) + row % kMmaRows;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < args.k_slices; first += 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += first + i < args.k_slices ? own[(first + i) * kMmaRows] : 0;
  }
  const GemvMatrix& w = args.matrices[work.matrix + second];
#pragma unroll 1
  for (int i = 0; w.bias != nullptr && i < work.experts; ++i) {
    const GemvWork::Position at = work.position_of(args, i * args.row_steps);
    const float weight = args.routing != nullptr ? load_float(args.routing, args.routing_dtype, at.choice) : 1;
    sum = fmaf(load_float(w.bias, w.bias_dtype, at.expert * w.bias_stride + work.first_row(args) + row), weight, sum);
  }
  return sum;
}

// A thread finishes an output. The loop keeps each warp whole, since its lanes hold the experts.
__device__ __forceinline__ void finish_outputs(const GemvArguments& args, const GemvWork& work, const float* partials) {
  const GemvMatrix& w = args.matrices[work.matrix];
  const u32 count = work.tokens * work.outputs;
#pragma unroll 1
  for (u32 own = threadIdx.x; own - threadIdx.x % kWarpSize < count; own += blockDim.x) {
    const u32 index = min(own, count - 1);
    const u32 token = work.tokens == 1 ? 0 : index / work.outputs;
    const u32 output = index - token * work.outputs;
    const u32 in_turns = args.gating == Gating::kAlternateRows ? 1 : 0;
    float value = product_of(args, work, partials, 0, token, output << in_turns);
    if (args.gating != Gating::kNone)
      value =
          args.gate.of(value, product_of(args, work, partials, 1 - in_turns, token, (output << in_turns) + in_turns));
    if (own >= count) continue;
    const i64 at = (work.first_token + token) * w.y_stride + work.first_output + output;
    if (args.accumulates) value += load_float(w.y, w.y_dtype, at);
    store_float(w.y, w.y_dtype, at, work.is_faulty ? float_from_bits(kNanBits) : value);
  }
}

}  // namespace kernlet::kernels
