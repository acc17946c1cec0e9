// What the parts of the matmul operation share.
#pragma once

#include "plugins/host/operations.hpp"
#include "plugins/kernels/matmul/arguments.hpp"

namespace kernlet::plugin {

struct Grid {
  i64 token_blocks;
  i64 row_blocks;
};

// For the kernels whose blocks each take one part of the product.
Grid grid_for(const Row& row, const kernels::MatmulArguments& a, i64 multiprocessors);
void launch_parts(Backend& backend, const Job& job, uint32_t kernel, const kernels::MatmulArguments& product);

// For matmul_tiles.
void launch_tiles(Backend& backend, const Job& job, uint32_t kernel, const kernels::MatmulArguments& product);

// For a dense kernel, the weights are decoded to x's type in the scratch, a panel of rows at a time.
class Panels {
 public:
  Panels(const Row& row, const Job& job, i64 multiprocessors);

  // The same for every kernel.
  static i64 scratch_bytes(const Job& job);
  // An estimate of the dense kernel's time, for comparing tiles.
  [[nodiscard]] i64 cost() const { return cost_; }
  void run(Backend& backend, const Job& job, uint32_t kernel, const kernels::MatmulArguments& whole) const;

 private:
  i64 rows_ = 0;
  i64 cost_ = 0;
};

}  // namespace kernlet::plugin
