// Launches matmul_few_rows, for one product or for several of one x.
#pragma once

#include "plugins/families/matmul/host/problem.hpp"

namespace kernlet::plugin {

void launch_few_rows(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                     const kernels::MatmulArguments& part);

// For a job of op::FusedMatmul. False unless one launch should beat separate products.
bool choose_fused_few_rows(const Backend& backend, const Job& job, kl_choice& choice);
void launch_fused_few_rows(Backend& backend, const Job& job, const kl_choice& choice);

}  // namespace kernlet::plugin
