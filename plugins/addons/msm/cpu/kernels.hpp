// The CPU's kernels, as the declarations name them.
#pragma once

#include <kernlet/plugin.h>

#include "plugins/addons/msm/jobs.hpp"

namespace kernlet::msm {

kl_status run_sum(const kl_host* host, const kl_job* job);
uint64_t scratch_of_sum(const kl_host* host, const kl_job* job);
kl_status run_convert(const kl_host* host, const kl_job* job);
kl_status run_generate(const kl_host* host, const kl_job* job);

void convert_points(const kl_host& host, const kl_job& job, const ConvertArguments& args);

// Calls `body` for each index, on the context's threads.
template <class Body>
void for_each_index(const kl_host& host, i64 count, i64 grain, Body body) {
  const auto range = [](void* own, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) (*static_cast<Body*>(own))(index);
  };
  host.parallel_for(host.self, count, grain, range, &body);
}

}  // namespace kernlet::msm
