// Shares the bands of a sparse matrix among threads.
#pragma once

#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/sparse/poison.hpp"

namespace kernlet::cpu {

constexpr i64 kEntriesInTask = 2048;

// `visit` takes a range of the bands of all passes, and the fault to note in.
template <class Visit>
void share_bands(const Job& job, const sparse::Pattern& pattern, i64 passes, i64 entries_in_task, const Visit& visit) {
  const i64 bands = pattern.bands();
  const i64 entries = pattern.is_two_of_four ? entries_in_task : pattern.entries.count / greater<i64>(bands, 1);
  parallel_for(job.threads, passes * bands, 1 + entries_in_task / (entries + 8), [&](int64_t begin, int64_t end) {
    sparse::Fault fault;
    visit(begin, end, fault);
    if (fault.exists()) job.report(fault.cause(), fault.index());
  });
}

// `visit` takes a pass, a band, and the fault.
template <class Visit>
void for_each_band(const Job& job, const sparse::Pattern& pattern, i64 passes, const Visit& visit) {
  const i64 bands = pattern.bands();
  share_bands(job, pattern, passes, kEntriesInTask, [&](i64 begin, i64 end, sparse::Fault& fault) {
    for (i64 item = begin, pass = begin / bands; item < end; ++item) {
      if (item == (pass + 1) * bands) ++pass;
      visit(pass, item - pass * bands, fault);
    }
  });
}

}  // namespace kernlet::cpu
