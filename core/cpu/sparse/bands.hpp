// Shares the bands of a sparse matrix among threads.
#pragma once

#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/sparse/piece.hpp"

namespace kernlet::cpu {

// `visit` takes a pass, a band, and the fault to note in.
template <class Visit>
void for_each_band(const Job& job, const sparse::Pattern& pattern, i64 passes, const Visit& visit) {
  constexpr i64 kEntriesInTask = 2048;
  const i64 bands = pattern.bands();
  const i64 entries = pattern.is_two_of_four ? kEntriesInTask : pattern.entries.count / greater<i64>(bands, 1);
  parallel_for(job.threads, passes * bands, 1 + kEntriesInTask / (entries + 8), [&](int64_t begin, int64_t end) {
    sparse::Fault fault;
    for (i64 item = begin, pass = begin / bands; item < end; ++item) {
      if (item == (pass + 1) * bands) ++pass;
      visit(pass, item - pass * bands, fault);
    }
    if (fault.exists()) job.report(fault.cause(), fault.index());
  });
}

}  // namespace kernlet::cpu
