// A matmul job, unpacked into the kernels' arguments.
#pragma once

#include "plugins/families/matmul/host/kernels.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

class GpuModel;

// Every kernel counts tokens, rows and bytes of a row in 32 bits.
constexpr i64 kLongestAxis = i64{1} << 30;

struct MatmulProblem {
  MatmulProblem(const Backend& backend, const Job& job);
  // A product without experts or options.
  MatmulProblem(const Backend& backend, const kl_tensor& x, const kl_quantized& w, const kl_tensor& y,
                const kl_tensor& bias);

  // The same product with x in that form. Nothing if the call does not allow it.
  [[nodiscard]] std::optional<MatmulProblem> through(XForm wanted) const;
  void take_form(XForm wanted);

  [[nodiscard]] bool has_experts() const { return expert_rows.dtype != 0; }
  // Whether both operands are 8-bit codes.
  [[nodiscard]] bool is_scaled() const { return !is_float_dtype(given_x_type); }
  [[nodiscard]] bool has_scaled_copy() const { return form != XForm::kAsGiven && form != XForm::kBf16; }
  // Whether panels are scaled copies too. Weights of f16 need none.
  [[nodiscard]] bool has_scaled_panels() const {
    return form == XForm::kSplit || (form == XForm::kF16 && whole.w_dtype != KL_F16);
  }
  [[nodiscard]] bool is_decoded_by(const MatmulKernel& kernel) const {
    return kernel.weights == Takes::kPacked && !is_scaled();
  }
  [[nodiscard]] i64 value_bytes() const { return is_float_dtype(x_type) ? bytes_of(x_type) : 1; }
  // The pitch of a copy of so many columns of x, or of weights that have x's type.
  [[nodiscard]] i64 pitch_of_copy(i64 columns) const {
    return has_scaled_copy() ? kernels::scaled_row_bytes(columns, value_bytes()) + kernels::kRowScaleBytes
                             : round_up<i64>(columns * value_bytes(), 16);
  }
  // The columns of a tiled kernel's mainloop iteration, and the iterations for all of K.
  [[nodiscard]] i64 step_columns(const MatmulKernel& kernel) const {
    if (is_decoded_by(kernel)) return kernels::kStepColumns;
    return (kernel.kind == MatmulKind::kTiles ? kernels::kKTileBytes : 2 * kernel.tile.columns_per_step) /
           value_bytes();
  }
  [[nodiscard]] i64 steps_of(const MatmulKernel& kernel) const {
    return divide_up(whole.columns, step_columns(kernel));
  }
  // The tiles that so many tokens make. With experts, that is the most that any counts could give.
  [[nodiscard]] i64 token_tiles(i64 tokens, int tile_tokens) const;

  [[nodiscard]] i64 most_scratch() const {
    return options.most_scratch != 0 ? options.most_scratch : op::Matmul::kMostScratch;
  }
  // The share of that which is kept for the partial sums of split-K.
  [[nodiscard]] i64 most_partial_bytes() const { return most_scratch() / 3; }

  // What a tuning file knows the product by.
  [[nodiscard]] u64 layer() const;

  kernels::MatmulArguments whole{};
  int given_x_type = 0;  // The dtype of x, or the format of its codes.
  int x_type = 0;        // The same as the kernel reads it.
  XForm form = XForm::kAsGiven;
  op::Matmul::Options options = {};
  kl_tensor expert_rows = {};
  i64 first_token = 0;  // Where this piece starts among all the tokens that `expert_rows` counts.
  i64 all_tokens;
  i64 multiprocessors;
  i64 l2_bytes;
  i64 most_reordered_bytes;       // The longest row of x that reorder_inputs holds in shared memory.
  bool lacks_bf16_mma;            // The GPU has tensor cores, but only for f16.
  const GpuModel* gpu = nullptr;  // Only while the kernel is being chosen.
  i64 forced_split_k = 0;         // 0 leaves split-K to the estimates.
};

// The blocks of a kernel that has no clusters.
struct Grid {
  i64 token_blocks;
  i64 row_blocks;
};
Grid grid_of(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows);

// Tensor cores are fed in chunks of 16 bytes.
inline bool has_aligned_rows(const void* data, i64 pitch) { return is_aligned(data, 16) && pitch % 16 == 0; }

// See MatmulArguments::group_multiplier.
u32 group_multiplier_for(i64 group_columns);

// The scratch for the experts' tile list.
i64 list_bytes(const MatmulProblem& problem, i64 tokens, int tile_tokens);

}  // namespace kernlet::plugin
