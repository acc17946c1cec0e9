// What the host passes to the kernels that search.
#pragma once

#include "core/formats/search/jobs.hpp"
#include "plugins/families/quantize/kernels/tile.hpp"

namespace kernlet::kernels {

template <class Job>
struct SearchArguments {
  Job job;
  Report* report;
};

}  // namespace kernlet::kernels
