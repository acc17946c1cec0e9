// A matmul job, unpacked into the kernels' arguments.
#pragma once

#include "plugins/families/matmul/host/kernels.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

struct MatmulProblem {
  MatmulProblem(const Backend& backend, const Job& job);

  [[nodiscard]] bool has_experts() const { return expert_rows.dtype != 0; }
  // Whether both operands are 8-bit codes.
  [[nodiscard]] bool is_scaled() const { return !is_float_dtype(x_type); }
  [[nodiscard]] bool is_decoded_by(const MatmulKernel& kernel) const {
    return kernel.weights == Takes::kPacked && !is_scaled();
  }
  [[nodiscard]] i64 value_bytes() const { return is_scaled() ? 1 : bytes_of(x_type); }
  // The mainloop iterations that a tiled kernel takes for all of K.
  [[nodiscard]] i64 steps_of(const MatmulKernel& kernel) const {
    const i64 bytes = whole.columns * value_bytes();
    return is_decoded_by(kernel) ? divide_up<i64>(bytes, i64{kernels::kKTilesPerStep} * kernels::kKTileBytes)
                                 : divide_up<i64>(bytes, kernels::kKTileBytes);
  }
  // The tiles that so many tokens make. With experts, that is the most that any counts could give.
  [[nodiscard]] i64 token_tiles(i64 tokens, int tile_tokens) const;

  kernels::MatmulArguments whole{};
  int x_type = 0;  // The dtype of x, or the format of its codes.
  const kl_tensor& expert_rows;
  i64 first_token;  // Where this piece starts among all the tokens that `expert_rows` counts.
  i64 all_tokens;
  i64 multiprocessors;
  i64 most_scratch;
  i64 forced_split_k;  // 0 leaves split-K to the estimates.
};

// The blocks of a kernel that has no clusters.
struct Grid {
  i64 token_blocks;
  i64 row_blocks;
};
Grid grid_of(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows);

// Tensor cores are fed in chunks of 16 bytes.
inline bool has_aligned_rows(const void* data, i64 pitch) { return is_aligned(data, 16) && pitch % 16 == 0; }

// The scratch for the experts' tile list.
i64 list_bytes(const MatmulProblem& problem, i64 tokens, int tile_tokens);

}  // namespace kernlet::plugin
