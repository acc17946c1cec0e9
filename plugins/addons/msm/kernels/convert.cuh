// The operations that have a thread for each point.
#pragma once

#include "plugins/addons/msm/kernels/math/conversion.hpp"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

namespace convert {

using Arguments = msm::ConvertArguments;

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const i64 index = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  if (index >= args.rows * args.terms) return;
  const i64 row = args.rows == 1 ? 0 : index / args.terms;
  msm::convert_point<G>(args, row, index - row * args.terms, [&](msm::Fault fault, i64 position) {
    report_fault(args.report, static_cast<Report::Cause>(fault), position);
    for (i64 each = row; each < row + args.sharing_rows; ++each)
      atomicOr(&args.totals.of<msm::Xyzz<typename G::Field>>(each).has_fault, 1U);
  });
}

}  // namespace convert

namespace generate {

using Arguments = msm::GenerateArguments;

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const i64 index = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  if (index < args.rows * args.terms) msm::generate_point<G>(args, index / args.terms, index % args.terms);
}

}  // namespace generate
}  // namespace kernlet::kernels
