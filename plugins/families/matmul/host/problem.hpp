// A matmul job, unpacked.
#pragma once

#include "plugins/families/matmul/host/kernels.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

struct Problem {
  Problem(const Backend& backend, const Job& job);

  [[nodiscard]] bool has_experts() const { return counts.dtype != 0; }
  // Both operands are 8-bit codes.
  [[nodiscard]] bool is_scaled() const { return !is_float_dtype(x_type); }
  [[nodiscard]] bool is_decoded_by(const MatmulKernel& row) const {
    return row.weights == Takes::kStored && !is_scaled();
  }
  [[nodiscard]] i64 value_bytes() const { return is_scaled() ? 1 : bytes_of(x_type); }
  // With experts, the most that the counts could give.
  [[nodiscard]] i64 token_tiles(i64 tokens, int tile_tokens) const;

  kernels::MatmulArguments whole{};
  int x_type = 0;  // Its dtype, or the format of its codes.
  const kl_tensor& counts;
  i64 first_token;  // Among all that the counts are for.
  i64 all_tokens;
  i64 multiprocessors;
  i64 most_scratch;
};

// The blocks of a kernel that has no clusters.
struct Grid {
  i64 token_blocks;
  i64 row_blocks;
};
Grid grid_of(const MatmulKernel& row, const Problem& problem, i64 tokens, i64 rows);

// Tensor cores are fed in pieces of 16 bytes.
inline bool has_aligned_rows(const void* data, i64 pitch) { return is_aligned(data, 16) && pitch % 16 == 0; }

// Queues the kernel that writes the experts' tiles for some of the job's tokens, at the start of the scratch.
const kernels::TokenTile* list_tiles(Backend& backend, const Job& job, const Problem& problem, i64 first, i64 tokens,
                                     int tile_tokens);
i64 list_bytes(const Problem& problem, i64 tokens, int tile_tokens);

}  // namespace kernlet::plugin
