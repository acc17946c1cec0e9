// Launches matmul_few_rows, for one product or for several of one x.
#pragma once

#include "plugins/families/matmul/host/problem.hpp"

namespace kernlet::plugin {

void launch_few_rows(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                     const kernels::MatmulArguments& part);

// The kernel for a job of op::FusedMatmul, if one launch of it should beat separate products.
std::optional<uint32_t> choose_fused_few_rows(const Backend& backend, const Job& job);
void launch_fused_few_rows(Backend& backend, const Job& job, uint32_t index);

}  // namespace kernlet::plugin
