// Schedules and launches matmul_warp_steps.
#pragma once

#include "plugins/families/matmul/host/stream_schedule.hpp"

namespace kernlet::plugin {

// Nothing if no schedule fits shared memory.
std::optional<TimedStream> fastest_warp_steps(const MatmulKernel& kernel, const MatmulProblem& problem, i64 tokens);

void launch_warp_steps(Backend& backend, const Job& job, uint32_t index, const StreamSchedule& schedule,
                       const kernels::MatmulArguments& part);

}  // namespace kernlet::plugin
