// Fills a matmul kernel's arguments, and launches it.
#pragma once

#include "plugins/families/matmul/host/cost.hpp"

namespace kernlet::plugin {

// Whether y is aligned for stores of four values.
bool can_store_vectors(const kernels::MatmulArguments& a);

// Whether a tiled kernel may use PDL. Unless the weights are ready it waits before it reads anything, so it may after
// any helper kernel.
bool may_overlap(const MatmulProblem& problem, const kernels::MatmulArguments& part);

// Returns the grid of a kernel without clusters, and sets the arguments that tell each block its tile.
Grid set_grid(const MatmulKernel& kernel, const MatmulProblem& problem, kernels::MatmulArguments& part);

// `part` is the whole problem, or a batch and a panel of it.
void launch_matmul(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                   const Schedule& schedule, const kernels::MatmulArguments& part);

// Queues list_tiles, which lists the experts' tiles of these tokens at the start of the scratch.
const kernels::TokenTile* launch_tile_list(Backend& backend, const Job& job, uint32_t index,
                                           const MatmulProblem& problem, i64 first_token, i64 tokens,
                                           const MatmulKernel& kernel);

}  // namespace kernlet::plugin
