// The operation sum on a GPU.
#pragma once

#include "plugins/addons/msm/host/kernels.hpp"
#include "plugins/addons/msm/jobs.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

// The operation's kernel for the job's group.
uint32_t choose_for_group(const Backend& backend, const Job& job);

void choose_sum(const Backend& backend, const Job& job, kl_choice& choice);
void run_sum(Backend& backend, const Job& job, const kl_choice& choice);

}  // namespace kernlet::plugin
