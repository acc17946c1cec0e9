// The add-on's conformance cases.
#pragma once

#include <kernlet/plugin.h>

namespace kernlet::msm {

void run_cases(void (*run)(void* suite, const kl_case* one), void* suite);

}  // namespace kernlet::msm
