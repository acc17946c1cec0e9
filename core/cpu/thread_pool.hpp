// The process's one pool of CPU threads. It starts on first use and sleeps between calls.
#pragma once

#include <cstdint>
#include <functional>

namespace kernlet::cpu {

using RangeTask = std::function<void(int64_t begin, int64_t end)>;

// Runs `task` over [0, count) in ranges of `grain`, on up to `threads` threads, the caller's included. The ranges do
// not depend on `threads`. Tasks run with IEEE rounding and subnormals whatever the caller has set, and must not throw.
void parallel_for(uint32_t threads, int64_t count, int64_t grain, const RangeTask& task);

// The same, for tasks that need room of their own. No two that run at once have the same `worker`, which is below
// `threads` and below the number of ranges.
using WorkerTask = std::function<void(int worker, int64_t begin, int64_t end)>;
void parallel_for_workers(uint32_t threads, int64_t count, int64_t grain, const WorkerTask& task);

}  // namespace kernlet::cpu
