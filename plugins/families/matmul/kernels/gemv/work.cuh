// What a block of matmul_gemv computes: its tokens, their experts, and its rows.
#pragma once

#include "core/formats/selection.hpp"
#include "plugins/families/matmul/kernels/gemv/layout.hpp"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// The steps of the experts follow one another, as if their rows were joined along K. Whole warps must use it.
struct GemvWork {
  int matrix;  // The first, if there is a gate.
  u32 first_output;
  int outputs;
  int rows;          // Of each matrix.
  int matrix_slabs;  // The same in slabs. Those of a gate's second matrix follow.
  int slabs;

  u32 first_token;  // A row of y.
  int tokens = 1;
  int experts = 1;
  u32 own_expert = 0;  // Lane i holds the i-th expert, and above it the slot of that choice.
  bool is_faulty = false;

  __device__ __forceinline__ explicit GemvWork(const GemvArguments& args) {
    const u32 row_block = args.items == 1 ? blockIdx.x : blockIdx.x / args.items;
    const u32 item = blockIdx.x - row_block * args.items;
    matrix = (row_block >= args.matrices[1].first_block ? 1 : 0) + (row_block >= args.matrices[2].first_block ? 1 : 0);
    const GemvMatrix& w = args.matrices[matrix];
    const u32 block = row_block - w.first_block;
    first_output = block * w.block_outputs + lesser(block, w.taller_blocks);
    outputs = static_cast<int>(w.block_outputs) + (block < w.taller_blocks ? 1 : 0);
    rows = args.gating == Gating::kAlternateRows ? 2 * outputs : outputs;
    matrix_slabs = (rows + kMmaRows - 1) / kMmaRows;
    slabs = args.gating == Gating::kTwoMatrices ? 2 * matrix_slabs : matrix_slabs;

    first_token = item * args.item_tokens;
    if (args.indices != nullptr) {
      read_choices(args, row_block == 0);
    } else if (args.tile_list != nullptr) {
      const TokenTile entry = args.tile_list[item];
      first_token = entry.first;
      tokens = entry.tokens;
      own_expert = entry.expert;
    } else {
      tokens = static_cast<int>(lesser<i64>(args.tokens - first_token, args.item_tokens));
    }
  }

  struct Position {
    u32 expert;
    u32 choice;  // An index of the routing weights.
    int step;    // Along the expert's own rows.
  };

  [[nodiscard]] __device__ __forceinline__ Position position_of(const GemvArguments& args, int step) const {
    const int index = args.slots > 1 ? static_cast<int>(static_cast<u32>(step) / args.row_steps) : 0;
    const u32 entry = __shfl_sync(ptx::kFullMask, own_expert, index);
    return {entry & ((1U << kExpertBits) - 1), first_token * args.slots + (entry >> kExpertBits),
            step - index * args.row_steps};
  }

  // The block's first row in each expert, not counting the matrix's own first_row.
  [[nodiscard]] __device__ __forceinline__ u32 first_row(const GemvArguments& args) const {
    return args.gating == Gating::kAlternateRows ? 2 * first_output : first_output;
  }

 private:
  // Leaves out the choices of no expert, whose weights and rows of x must not be read.
  __device__ __forceinline__ void read_choices(const GemvArguments& args, bool reports) {
    const int lane = ptx::lane_index();
    const u32 choice = first_token * args.slots + lane;
    const int expert = lane < args.slots ? expert_at(args.indices, args.wide_indices, choice, args.experts) : kNoExpert;
    if (expert == kBadExpert && reports && threadIdx.x < kWarpSize)
      report_fault(args.report, Report::kBadIndex, args.first_choice + choice);
    is_faulty = __ballot_sync(ptx::kFullMask, expert == kBadExpert) != 0;
    u32 chosen = __ballot_sync(ptx::kFullMask, expert >= 0);
    experts = __popc(chosen);
    int slot = lane;
    if ((chosen & (chosen + 1)) != 0) {
#pragma unroll 1
      for (int i = 0; i < lane; ++i) chosen &= chosen - 1;
      slot = max(__ffs(static_cast<int>(chosen)) - 1, 0);
    }
    own_expert = __shfl_sync(ptx::kFullMask, max(expert, 0), slot) | slot << kExpertBits;
  }
};

}  // namespace kernlet::kernels
