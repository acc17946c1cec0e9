// The warps of matmul_gemv leave partial sums in shared memory, which the block adds in a fixed order.
#pragma once

#include "plugins/families/matmul/kernels/gemv/work.cuh"
#include "plugins/families/matmul/kernels/octets.cuh"

namespace kernlet::kernels {

// The sums are indexed by slab, token, slice and row.
struct BlockPartials {
  const GemvArguments& args;
  float* sums;

  [[nodiscard]] __device__ __forceinline__ float* of(u32 slab, u32 token, u32 slice) const {
    return sums + ((slab * args.item_tokens + token) * args.k_slices + slice) * kMmaRows;
  }

  // For a warp that has no rounds.
  __device__ __forceinline__ void clear(const GemvWork& work, const WarpRounds& rounds) const {
#pragma unroll 1
    for (int slab = rounds.group; slab < work.slabs; slab += args.row_groups) {
#pragma unroll 1
      for (u32 i = threadIdx.x % kWarpSize; i < work.tokens * kMmaRows; i += kWarpSize)
        of(slab, i / kMmaRows, rounds.slice)[i % kMmaRows] = 0;
    }
  }
};

// A quad adds up its lanes' sums. Its first lane keeps the upper row's, and its second the lower row's.
__device__ __forceinline__ void add_to_partials(const float2& acc, bool is_first, float* partials) {
  const u32 lane = threadIdx.x % kWarpSize;
  const bool is_odd = lane % 2 != 0;
  float& own = partials[lane / 4 + lane % 2 * kHalfRows];
  const float before = is_first || lane % 4 >= 2 ? 0 : own;
  float sum = (is_odd ? acc.y : acc.x) + __shfl_xor_sync(ptx::kFullMask, is_odd ? acc.x : acc.y, 1);
  sum += __shfl_xor_sync(ptx::kFullMask, sum, 2);
  if (lane % 4 < 2) own = before + sum;
}

__device__ __forceinline__ i64 bias_index(const GemvArguments& args, const GemvWork& work, const GemvBias& bias,
                                          u32 expert, u32 output) {
  return expert * bias.stride + (work.first_output + output) * args.row_step;
}

// The epilogue would otherwise wait for memory.
__device__ __forceinline__ void prefetch_biases(const GemvArguments& args, const GemvWork& work) {
  const GemvBias& bias = args.matrices[work.matrix].biases[0];
  if (bias.values == nullptr || args.indices != nullptr || threadIdx.x >= work.outputs) return;
  ptx::prefetch_l1(static_cast<const u8*>(bias.values) +
                   bias_index(args, work, bias, work.expert, threadIdx.x) * value_bytes(bias.dtype));
}

// With indices, it is the weighted sum of the chosen experts' biases.
__device__ __forceinline__ float bias_of(const GemvArguments& args, const GemvWork& work, const GemvBias& bias,
                                         u32 output) {
  if (args.indices == nullptr)
    return load_float(bias.values, bias.dtype, bias_index(args, work, bias, work.expert, output));
  float sum = 0;
#pragma unroll 1
  for (u32 choice = work.first_token * args.slots; choice < (work.first_token + 1) * args.slots; ++choice) {
    const int expert = expert_at(args.indices, args.wide_indices, choice, args.experts);
    if (expert < 0) continue;
    const float weight = args.routing != nullptr ? load_float(args.routing, args.routing_dtype, choice) : 1;
    sum = fmaf(load_float(bias.values, bias.dtype, bias_index(args, work, bias, expert, output)), weight, sum);
  }
  return sum;
}

// A thread finishes an output.
__device__ __forceinline__ void finish_outputs(const GemvArguments& args, const GemvWork& work,
                                               const BlockPartials& partials, bool is_faulty) {
  constexpr int kSlicesAtOnce = 16;
  const GemvMatrix& w = args.matrices[work.matrix];
#pragma unroll 1
  for (u32 index = threadIdx.x; index < work.tokens * work.outputs; index += blockDim.x) {
    const u32 token = work.tokens == 1 ? 0 : index / work.outputs;
    const u32 output = index - token * work.outputs;
    const u32 slab = output >> (args.has_gate ? 3 : 4);
    const auto product = [&](int half) {
      const float* own = partials.of(slab, token, 0) + (output - slab * args.slab_outputs) + half * kHalfRows;
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kSlicesAtOnce; ++i) sums[i % 2] += i < args.k_slices ? own[i * kMmaRows] : 0;
      const float sum = sums[0] + sums[1];
      return w.biases[half].values != nullptr ? sum + bias_of(args, work, w.biases[half], output) : sum;
    };
    float value = product(0);
    if (args.has_gate) value = args.gate.of(value, product(1));
    const i64 at = (work.first_token + token) * w.y_stride + work.first_output + output;
    if (args.accumulates) value += load_float(w.y, w.y_dtype, at);
    store_float(w.y, w.y_dtype, at, is_faulty ? float_from_bits(kNanBits) : value);
  }
}

}  // namespace kernlet::kernels
