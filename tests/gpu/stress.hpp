// Trials on a real GPU that do not belong in selftest. Each throws if it fails.
#pragma once

#include <cstdio>

#include "core/check/compare.hpp"
#include "core/check/random.hpp"
#include "core/check/session.hpp"

namespace kernlet::check {

constexpr int64_t kLimit = int64_t{256} << 20;

template <class... Args>
void say(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  std::puts(format_arguments(pattern, fmt::make_format_args(arguments...)).c_str());
  std::fflush(stdout);
}

// Host data through every operation: under a limit of 256 MiB, and then with all but 300 MB of the card taken.
void limit_trial(int64_t gigabytes);

// Compresses host data under a limit of 256 MiB, on the CPU if there is no GPU. From 9 GiB on there are more than 2^32
// values, and the stream has more than 4 GiB.
void stream_trial(int64_t gigabytes);

// SpMM from host memory under a limit of 256 MiB.
void sparse_trial(int64_t gigabytes);

// Swaps between the usual plugin and `other` while eight threads call.
void swap_trial(const std::string& other);

// Each matching matmul kernel on one long product, and each sparse one on two: little enough for a race checker.
void kernels_trial(const std::string& pattern);

// Prints the host's time for a launch from a plan and for a plain call, beyond the driver's own.
void launch_trial();

// Makes a kernel fault, and expects the GPU to be reported as lost and the CPU to work.
void fault_trial();

}  // namespace kernlet::check
