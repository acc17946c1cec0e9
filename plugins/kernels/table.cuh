// A format's table, placed where lanes can index it independently.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::kernels {

// The whole block must call it, with at least kThreads threads.
template <class Format, int kThreads = 256>
__device__ __forceinline__ const float* share_table(const Weights& w) {
  if constexpr (Format::kTableSize == 0) {
    return nullptr;
  } else {
    __shared__ float table[Format::kTableSize];
#pragma unroll
    for (int first = 0; first < Format::kTableSize; first += kThreads) {
      if (const u32 code = first + threadIdx.x; code < Format::kTableSize) table[code] = Format::level(w, code);
    }
    __syncthreads();
    return table;
  }
}

}  // namespace kernlet::kernels
