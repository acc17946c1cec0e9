// A format's table, placed where lanes can index it independently.
#pragma once

#include "core/formats/format.hpp"

namespace kernlet::kernels {

// The whole block must call it.
template <class Format>
__device__ __forceinline__ const float* share_table(const Weights& w) {
  if constexpr (Format::kTableSize == 0) {
    return nullptr;
  } else {
    __shared__ float table[Format::kTableSize];
    if (threadIdx.x < Format::kTableSize) table[threadIdx.x] = Format::level(w, threadIdx.x);
    __syncthreads();
    return table;
  }
}

}  // namespace kernlet::kernels
