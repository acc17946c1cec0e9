// Writes the key of each of a scalar's digits, and clears the sort's counters.
#pragma once

#include "plugins/addons/msm/kernels/math/encoding.hpp"

namespace kernlet::kernels::digits {

using Arguments = msm::DigitsArguments;

template <class Arch, class G, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  for (u32 i = grid_thread(); i < args.counter_count; i += gridDim.x * kTile.threads()) args.counters[i] = 0;
  const u32 row = grid_thread() / args.terms;
  const u32 term = grid_thread() % args.terms;
  if (row >= args.rows) return;
  const msm::Scalar scalar = msm::read_scalar<G>(args.scalars.at(row, term), args.encoding);
  const msm::Windows& windows = args.windows;
  u32* key = args.keys + row * windows.count() * args.terms + term;
  for (int set = 0; set < windows.sets; ++set) {
    const u32 first_bucket = (row * windows.sets + set) * windows.buckets();
    for (int copy = 0; copy < windows.copies; ++copy, key += args.terms) {
      const int digit = windows.digit(scalar, copy, set);
      const u32 bucket = first_bucket + ((digit < 0 ? -digit : digit) & (windows.buckets() - 1));
      *key = digit == 0 ? msm::kNoKey : 2 * bucket + (digit < 0 ? 1 : 0);
    }
  }
}

}  // namespace kernlet::kernels::digits
