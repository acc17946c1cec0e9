// What a block of matmul_gemv computes, and what each of its warps takes of that.
#pragma once

#include "core/formats/selection.hpp"
#include "plugins/families/matmul/kernels/gemv/layout.hpp"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

struct GemvWork {
  u32 row_block;
  int matrix = 0;
  u32 first_output;
  int outputs;
  int slabs;
  u32 first_token;  // A row of y.
  int tokens;
  u32 expert = 0;  // That of the tile list.

  __device__ __forceinline__ explicit GemvWork(const GemvArguments& args)
      : row_block(args.items == 1 ? blockIdx.x : blockIdx.x / args.items) {
    u32 block = row_block;
#pragma unroll
    for (const u32 first : args.first_blocks) {
      if (row_block < first) continue;
      ++matrix;
      block = row_block - first;
    }
    const GemvMatrix& w = args.matrices[matrix];
    first_output = (block * w.block_slabs + lesser(block, w.taller_blocks)) * args.slab_outputs;
    slabs = static_cast<int>(w.block_slabs) + (block < w.taller_blocks ? 1 : 0);
    outputs = static_cast<int>(lesser<u32>(slabs * args.slab_outputs, w.outputs - first_output));

    const u32 item = blockIdx.x - row_block * args.items;
    first_token = item * args.item_tokens;
    tokens = static_cast<int>(lesser<u32>(args.tokens - first_token, args.item_tokens));
    if (args.tile_list != nullptr) {
      const TokenTile entry = args.tile_list[item];
      first_token = entry.first;
      tokens = entry.tokens;
      expert = entry.expert;
    }
  }
};

// A step of a slab. The row does not count the halves' own first_row.
struct SlabStep {
  u32 row;
  int step;

  // The codes of row `index` of a half.
  [[nodiscard]] __device__ __forceinline__ const u8* codes_of(const GemvArguments& args, const GemvLayout& w,
                                                              const GemvHalf& half, u32 index) const {
    return half.codes + step * w.step_bytes + u64{row + half.first_row + index * args.row_step} * w.pitch;
  }
  // The group of the lane's first run in its row of a half.
  [[nodiscard]] __device__ __forceinline__ u32 own_group(const GemvArguments& args, const GemvLayout& w,
                                                         const GemvHalf& half) const {
    const u32 lane = threadIdx.x % kWarpSize;
    return (row + half.first_row + lane / 4 * args.row_step) * w.scales_per_row +
           __umulhi(2 * (step * kStepRuns + lane % 4 * 2), w.group_multiplier);
  }
};

// In a round a warp multiplies its slabs by one step of x. The steps of a token's experts follow one another, as if
// their rows were joined along K. Lane i holds what the warp needs for its round i, and `of` reads that.
struct WarpRounds {
  int slice;
  int group;  // Also its first slab.
  u32 live;   // A bit for each round that has a step and an expert.

  u32 row;  // That of the warp's first slab, not counting the halves' own first_row.
  int step;
  u32 x_row;
  float weight = 1;
  u32 globals[2] = {};
  bool is_faulty = false;

  __device__ __forceinline__ WarpRounds(const GemvArguments& args, const GemvWork& work, int warp)
      : x_row(work.first_token) {
    const GemvMatrix& w = args.matrices[work.matrix];
    group = static_cast<int>(warp * args.slice_multiplier >> 16);
    slice = warp - group * args.k_slices;
    step = slice + ptx::lane_index() * args.k_slices;
    int expert = step < args.slots * args.row_steps ? static_cast<int>(work.expert) : kNoExpert;
    if (args.indices != nullptr && expert != kNoExpert) expert = read_choice(args, work);
    row = expert * w.expert_rows + (work.first_output + group * args.slab_outputs) * args.row_step;
    live = __ballot_sync(ptx::kFullMask, expert >= 0 && group < work.slabs);
    if (w.layout.global_rows == 0 || expert < 0 || live == 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const GemvHalf& own = w.halves[half];
      const u32 first = lesser(row + own.first_row, own.rows - 1);  // The last slab may have no lower half.
      globals[half] = reinterpret_cast<const u32*>(own.extras)[first / w.layout.global_rows];
    }
  }

  // The value for the first of these rounds.
  template <class T>
  static __device__ __forceinline__ T of(T value, u32 rounds) {
    return __shfl_sync(ptx::kFullMask, value, __ffs(static_cast<int>(rounds)) - 1);
  }
  [[nodiscard]] __device__ __forceinline__ SlabStep first_slab(u32 rounds) const {
    return {of(row, rounds), of(step, rounds)};
  }

 private:
  __device__ __forceinline__ int read_choice(const GemvArguments& args, const GemvWork& work) {
    const u32 slot = args.slots == 1 ? 0 : static_cast<u32>(step) / args.row_steps;
    const u32 choice = work.first_token * args.slots + slot;
    const int expert = expert_at(args.indices, args.wide_indices, choice, args.experts);
    if (args.routing != nullptr) weight = load_float(args.routing, args.routing_dtype, choice);
    step -= static_cast<int>(slot) * args.row_steps;
    x_row = args.x_repeats == 1 ? choice : choice / args.x_repeats;
    is_faulty = expert == kBadExpert;
    if (is_faulty && group == 0 && work.row_block == 0 && step == 0)
      report_fault(args.report, Report::kBadIndex, args.first_choice + choice);
    return expert;
  }
};

}  // namespace kernlet::kernels
