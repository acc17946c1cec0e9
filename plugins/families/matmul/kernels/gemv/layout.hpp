// The arguments and the shared memory of matmul_gemv, which the host sizes for each launch. gemv.cuh has the method.
//
// In shared memory each warp has its stages, a step of x as it is stored, and that step's digits. The block's partial
// sums follow.
#pragma once

#include "core/formats/gate.hpp"
#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

// The formats whose values are a scale times a byte less a zero, plus an offset.
using GemvFormats =
    FormatList<gguf::Q4K, gguf::Q6K, Grouped<4>, gguf::Q40, gguf::Q80, gguf::Q5K, gguf::Iq4Xs, gguf::Iq4Nl, Mxfp4,
               gguf::Mxfp4, Nvfp4, gguf::Nvfp4, Grouped<8>, Grouped<3>, Grouped<2>, gguf::Q41, gguf::Q50, gguf::Q51,
               gguf::Q2K, gguf::Q3K, gguf::Iq1S, gguf::Iq1M, gguf::Iq2Xxs, gguf::Iq2Xs, gguf::Iq2S, gguf::Iq3Xxs,
               gguf::Iq3S, gguf::Tq10, gguf::Tq20, gguf::Q10, gguf::Q20, RowInt8>;

// What the kernel needs of a format's codes in global memory. It follows from the size of a block, or of a run.
template <class Format>
KL_PORTABLE constexpr int gemv_alignment() {
  int bytes = step_bytes<Format>() / (kStepColumns / kRunLength);
  if constexpr (BlocksOfGguf<Format>) bytes = Format::kBlockBytes;
  return bytes % 16 == 0 ? 16 : (bytes % 4 == 0 ? 4 : 1);
}

constexpr int kStepRuns = kStepColumns / kRunLength;
constexpr int kMostGemvMatrices = 3;
constexpr int kMostGemvRounds = kWarpSize;  // A lane describes each of its warp's rounds.
constexpr int kHalfRows = kMmaRows / 2;

// The chunks that cover a step of a row, wherever it may start.
template <class Format>
constexpr int kGemvChunks = divide_up(step_bytes<Format>() + 16 - gemv_alignment<Format>(), 16);

// A stage's pitch is an odd number of chunks, so that eight rows start in different banks.
KL_PORTABLE constexpr u32 stage_pitch_for(u32 chunks) { return (chunks | 1) * 16; }

template <class Format>
concept ScaledByHalfRuns = requires { Format::kSubBlock; };

// A run of one token of x, as integers of four signed bytes, lowest first. Of a step's runs the even ones come first,
// so that a quad's lanes read neighbours, which lie in different banks.
struct alignas(16) DigitRun {
  u32 digits[4][kRunLength / 4];
  // For each half of the run, or twice for the whole: the sums of the low and of the high 16 bits.
  struct alignas(8) Sums {
    int low;
    int high;
  } sums[2];
  float totals[2];  // The same as one number, in units of the high bits.
  float scale;      // What a unit of the high bits stands for. 0 past the end of the row.
};

// A lane's scales, where those lie apart from the codes: for each of its two rows, the aligned word that holds the
// scales of its two runs, and the word that holds their zero points.
struct alignas(16) ScaleWords {
  u32 scales[2];
  u32 zeros[2];
};

// All but the addresses. A gate's two matrices must agree in it.
struct GemvLayout {
  int format_index;  // In GemvFormats.
  u32 pitch;
  u32 step_bytes;
  int chunks;  // The chunks that cover a step of these rows. It may be fewer than the format needs at most.
  u32 stage_pitch;
  u32 scale_bytes;  // For each group. 0 if the scales lie among the codes.
  u32 scales_per_row;
  u32 group_multiplier;  // As in MatmulArguments.
  u32 global_rows;       // The rows that share a global scale, as a block's must. 0 if the format has none.
  int scale_dtype;
  bool by_half_runs;
  bool has_zeros;
  bool scale_per_run;  // A lane's two runs have neighbouring scales, and not the same.

  bool operator==(const GemvLayout&) const = default;
};

// Where the upper or the lower eight rows of each slab come from. With a gate those are the gate's and the up
// projection's rows for the same eight outputs.
struct GemvHalf {
  const u8* codes;
  const u8* scales;
  const u8* extras;  // Zero points, or global scales.
  u32 first_row;     // In each expert.
  u32 rows;          // Of the whole tensor.
};

struct GemvBias {
  const void* values;
  i64 stride;
  int dtype;
};

struct GemvMatrix {
  // Its row blocks share the slabs. The first `taller_blocks` have one more than the others.
  u32 block_slabs;
  u32 taller_blocks;
  u32 outputs;      // For each token.
  u32 expert_rows;  // From one expert to the next.
  int careful_row;  // The last chunks of a row from this one on may pass the end of the weights.
  // From a slab of a warp to its next. Both keep the offsets within a chunk, or within a word of scales.
  u32 slab_bytes;
  u32 slab_groups;
  u32 four_rows_bytes;
  i64 to_lower_half;  // From a row of codes of the upper half.
  GemvLayout layout;
  GemvHalf halves[2];

  void* y;
  i64 y_stride;
  int y_dtype;
  GemvBias biases[2];  // The second is the up projection's.
};

// An item is some tokens and their experts. Block b takes item b % items, so that blocks that share weights run
// together. Each cache line of arguments that a kernel reads delays it, so those of a plain product come first.
struct GemvArguments {
  u32 items;
  u32 first_blocks[kMostGemvMatrices - 1];  // The first row block of each matrix after the first.
  int item_tokens;
  u32 tokens;
  bool weights_ready;  // The weights and the choice of experts may be read before the PDL wait.
  bool accumulates;
  bool has_gate;
  bool wide_indices;
  u32 row_step;      // From one output's row to the next: 2 if gate and up rows come in turns, and otherwise 1.
  int slab_outputs;  // 8 with a gate, and otherwise 16.

  const u8* x;
  i64 x_pitch;
  int x_dtype;
  int columns;
  int row_steps;
  int slots;

  // A row group is k_slices warps. The groups take the slabs round-robin.
  int k_slices;
  u32 slice_multiplier;  // A warp's index times this, over 2^16, is its index over k_slices.
  int row_groups;
  u32 stages;
  u32 stage_bytes;
  u32 words_at;   // In a stage, after the codes.
  u32 digits_at;  // In a warp's memory.
  u32 warp_bytes;
  u32 partials_at;

  // Without these, item i is the tokens from i * item_tokens on.
  const TokenTile* tile_list;
  // With these, item i is row i of y: the sum over `slots` choices, from choice i * slots on. Choice c multiplies row
  // c / x_repeats of x, times routing weight c if there are any.
  const void* indices;

  GemvMatrix matrices[kMostGemvMatrices];

  const void* routing;
  Report* report;
  i64 first_choice;  // For reports.
  int experts;       // 0 without a list or indices.
  int x_repeats;
  int routing_dtype;
  int matrix_count;
  Gate gate;
};

}  // namespace kernlet::kernels
