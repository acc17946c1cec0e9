// The share of the processor that Linux's control groups allow this process.
#pragma once

#include <cstdint>
#include <string>

namespace kernlet::cpu {

// The tightest quota of its group and of those above, rounded up to whole cores. UINT32_MAX if there is none.
// `root` is the folder that holds proc and sys, with a slash at its end.
uint32_t cores_in_quota(const std::string& root);

}  // namespace kernlet::cpu
