// Shares the bands of a sparse matrix among threads.
#pragma once

#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/sparse/piece.hpp"

namespace kernlet::cpu {

// `visit` takes a pass, a band, and the fault to note in.
template <class Visit>
void for_each_band(const Job& job, const sparse::Pattern& pattern, i64 passes, const Visit& visit) {
  constexpr int64_t kBandsInTask = 8;
  parallel_for(job.threads, passes * pattern.bands(), kBandsInTask, [&](int64_t begin, int64_t end) {
    sparse::Fault fault;
    for (i64 item = begin; item < end; ++item) visit(item / pattern.bands(), item % pattern.bands(), fault);
    if (fault.exists()) job.report(fault.cause(), fault.index());
  });
}

}  // namespace kernlet::cpu
