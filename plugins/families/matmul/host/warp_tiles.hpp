// The schedules and launches of matmul_warp_tiles and matmul_warp_slabs.
#pragma once

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {

// The tiles of one launch, and which of them are split along K.
struct WarpGrid {
  WarpGrid(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows, const Schedule& schedule);

  [[nodiscard]] i64 blocks() const { return whole_tiles + split_tiles * split_k; }
  [[nodiscard]] i64 partial_bytes() const {
    return split_tiles * split_k * tile_tokens * tile_rows * i64{sizeof(float)};
  }

  i64 tile_tokens;
  i64 tile_rows;
  i64 token_tiles;
  i64 row_tiles;
  i64 split_k;
  i64 split_tiles;
  i64 whole_tiles;
};

TimedSchedule fastest_warp_tiles(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens, i64 rows,
                                 int experts);

// `add_splits` is the helper kernel, and `partials` its scratch. Only a split needs them.
void launch_warp_tiles(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                       const Schedule& schedule, const kernels::MatmulArguments& part, uint32_t add_splits,
                       float* partials);

}  // namespace kernlet::plugin
