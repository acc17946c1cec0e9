// The arguments and the shared memory of matmul_gemv, which the host sizes for each launch. gemv.cuh has the method.
//
// Shared memory holds the digits of x for one phase, then the partial sums, and then each warp's stages.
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
constexpr int kMostSummedExperts = kWarpSize;  // A lane holds each.
constexpr int kExpertBits = 24;                // A lane holds the expert's slot above these.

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
// scales of its two runs, and the word that holds their zero points or their global scale.
struct alignas(16) ScaleWords {
  u32 scales[2];
  u32 extras[2];
};

// All but the addresses. A gate's two matrices must agree in it.
struct GemvLayout {
  int format_index;  // In GemvFormats.
  int scale_dtype;
  u32 pitch;
  u32 step_bytes;
  u32 chunks;  // The chunks that cover a step of these rows. It may be fewer than the format needs at most.
  u32 stage_pitch;
  u32 scale_bytes;  // For each group. 0 if the scales lie among the codes.
  u32 scales_per_row;
  u32 group_multiplier;  // As in MatmulArguments.
  u32 global_rows;       // The rows that share a global scale, as a slab's must. 0 if the format has none.
  bool by_half_runs;
  bool has_extras;     // Zero points, or global scales.
  bool scale_per_run;  // A lane's two runs have neighbouring scales, and not the same.

  bool operator==(const GemvLayout&) const = default;
};

struct GemvMatrix {
  GemvLayout layout;
  const u8* codes;
  const u8* codes_end;
  const u8* scales;
  const u8* extras;

  u32 first_row;    // Of each expert's rows, the first that this product takes.
  u32 expert_rows;  // From one expert to the next.
  const void* bias;
  i64 bias_stride;
  int bias_dtype;
  int y_dtype;
  void* y;
  i64 y_stride;
  u32 outputs;  // For each token.

  // The row blocks from `first_block` on share the outputs. The first `taller_blocks` have one more than the others.
  u32 first_block;
  u32 block_outputs;
  u32 taller_blocks;
};

// Where the gated activation finds its two inputs.
enum class Gating : u8 { kNone, kTwoMatrices, kAlternateRows };

// An item is some tokens and their experts. Block b takes item b % items, so that blocks that share weights run
// together.
struct GemvArguments {
  GemvMatrix matrices[kMostGemvMatrices];  // Each has its own y, unless there is a gate.
  int matrix_count;
  Gating gating;
  Gate gate;
  bool accumulates;
  bool weights_ready;  // The weights and the choice of experts may be read before the PDL wait.

  const u8* x;
  i64 x_pitch;
  int x_dtype;
  int columns;
  int row_steps;
  i64 tokens;
  int item_tokens;
  u32 items;

  // Without these, item i is the tokens from i * item_tokens on.
  const TokenTile* tile_list;
  // With these, item i is row i of y: the sum over `slots` choices, from choice i * slots on. Choice c multiplies row
  // c / x_repeats of x, times routing weight c if there are any.
  const void* indices;
  const void* routing;
  Report* report;
  i64 first_choice;  // For reports.
  int experts;       // 0 without a list or indices.
  int slots;
  int x_repeats;
  int routing_dtype;
  bool wide_indices;

  // A pass takes `pass_slabs` slabs, each with `k_slices` warps.
  int k_slices;
  u32 slice_multiplier;  // A warp's index times this, over 2^16, is its index over k_slices.
  int pass_slabs;
  int phase_steps;
  u32 token_pitch;  // From one token's digits to the next.
  u32 partials_at;
  u32 stages_at;
  u32 stage_bytes;
  u32 words_at;  // In a stage, after the codes.
};

}  // namespace kernlet::kernels
