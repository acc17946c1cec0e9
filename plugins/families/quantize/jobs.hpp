// The operations that search, in the terms of core/formats/search. Both backends read their jobs with these.
#pragma once

#include "core/formats/search/jobs.hpp"
#include "core/formats/search/schemes.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet::search {

static_assert(static_cast<int>(Fault::kNotFinite) == KL_CAUSE_NOT_FINITE &&
              static_cast<int>(Fault::kTooLarge) == KL_CAUSE_TOO_LARGE &&
              static_cast<int>(Fault::kBadIndex) == KL_CAUSE_BAD_INDEX &&
              static_cast<int>(Fault::kBadImportance) == KL_CAUSE_BAD_IMPORTANCE);

inline BlocksJob blocks_job_of(const JobView& job) {
  using Op = op::Search;
  Weights q = weights_of(job[Op::kQ]);
  if (job[Op::kScales].dtype != 0) q.parts[kScales] = job[Op::kScales].data;
  const Scheme scheme = scheme_of(q);
  return {.scheme = scheme,
          .starts = starts_for(scheme, job[Op::kImportance].dtype != 0),
          .q = q,
          .x = job[Op::kX].data,
          .x_dtype = job[Op::kX].dtype,
          .origin = job.axis(Op::kValues).first,
          .largest = job.data<const float>(Op::kGiven),
          .importance = job.data<const float>(Op::kImportance),
          .columns = job.options<Op>().columns,
          .matrix_values = job.options<Op>().matrix_values};
}

inline ColumnsJob columns_job_of(const JobView& job) {
  using Op = op::RoundColumns;
  const Weights q = weights_of(job[Op::kQ]);
  return {.scheme = scheme_of(q),
          .q = q,
          .x = job.data<const float>(Op::kX),
          .columns = job.data<const int>(Op::kColumns),
          .feedback = job.data<const float>(Op::kFeedback),
          .y = job.data<float>(Op::kY),
          .count = static_cast<int>(job[Op::kColumns].shape[0]),
          .first_row = job.axis(Op::kRows).first};
}

}  // namespace kernlet::search
