// The process's one pool of CPU threads. It starts on first use and sleeps between calls.
#pragma once

#include <cstdint>
#include <functional>

namespace kernlet::cpu {

using RangeTask = std::function<void(int64_t begin, int64_t end)>;

// Runs `task` over [0, count) in ranges of `grain`, on up to `threads` threads, the caller's included. The ranges do
// not depend on `threads`. Tasks run with IEEE rounding and subnormals whatever the caller has set, and must not throw.
void parallel_for(uint32_t threads, int64_t count, int64_t grain, const RangeTask& task);

}  // namespace kernlet::cpu
