// A format's 16 levels, placed where lanes can index them independently.
#pragma once

#include "core/formats/nf4.hpp"

namespace kernlet::kernels {

// Picks among immediates. Written in C++, it is turned back into an array in local memory.
template <class Format>
__device__ __forceinline__ float level_of(u32 code) {
  constexpr Levels kLevels = Format::levels();
  float level = kLevels.of[0];
#pragma unroll
  for (u32 i = 1; i < 16; ++i) {
    asm("{ .reg .pred p; setp.eq.u32 p, %1, %2; selp.f32 %0, %3, %0, p; }"
        : "+f"(level)
        : "r"(code), "r"(i), "f"(kLevels.of[i]));
  }
  return level;
}

// The whole block must call it.
template <class Format>
__device__ __forceinline__ const Levels& share_levels() {
  __shared__ Levels levels;
  if (threadIdx.x < 16) levels.of[threadIdx.x] = level_of<Format>(threadIdx.x);
  __syncthreads();
  return levels;
}

}  // namespace kernlet::kernels
