// Shares a product out among blocks.
#pragma once

#include "plugins/families/matmul/host/problem.hpp"

namespace kernlet::plugin {

// For the kernels whose blocks each take one part of the product. Sets the arguments that say which.
Grid share_out(const MatmulKernel& row, const Problem& problem, kernels::MatmulArguments& part);

// `part` is the whole problem, or a batch and a panel of it.
void launch_product(Backend& backend, const Job& job, uint32_t kernel, const Problem& problem,
                    kernels::MatmulArguments part);

}  // namespace kernlet::plugin
