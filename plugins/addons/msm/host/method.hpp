// Chooses the windows of a piece of a sum, and its rounds of affine additions, by their estimated time.
#pragma once

#include "plugins/addons/msm/jobs.hpp"

namespace kernlet::plugin {

struct SumMethod {
  static constexpr int kUsualRounds = 3;   // With more, the padding costs what they save.
  static constexpr i64 kMostAtOnce = 512;  // Of a thread's entries in pair_up. More would share the work less evenly.

  msm::Windows windows;
  int rounds;
};

// pair_up would have so many threads. The rounds are within the range that the caller allows.
SumMethod cheapest_method(const kl_host& host, const msm::SumJob& sum, i64 threads, int fewest_rounds, int most_rounds);

}  // namespace kernlet::plugin
