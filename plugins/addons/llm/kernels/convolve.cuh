// A causal convolution. A thread takes a few tokens of one channel, so it reads whole sectors whichever axis of x is
// packed.
#pragma once

#include "plugins/addons/llm/kernels/quads.cuh"
#include "plugins/addons/llm/kernels/vocabulary.hpp"

namespace kernlet::kernels::convolve {

using Arguments = ConvolveArguments;

template <class Arch, class Format, class T, RowTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const u32 channel_blocks = divide_up<u32>(a.extent.length, kTile.threads());
  const u32 token_tiles = divide_up<u32>(a.extent.inner, kConvolvedTokens);
  const u32 channel = blockIdx.x % channel_blocks * kTile.threads() + threadIdx.x;
  const u32 tile = blockIdx.x / channel_blocks;
  const u32 matrix = tile / token_tiles;
  Place at{matrix / a.extent.middle, matrix % a.extent.middle, tile % token_tiles * kConvolvedTokens};
  ptx::griddep_launch_and_wait<Arch>();
  if (channel >= a.extent.length) return;
#pragma unroll 1
  for (const u32 end = min(at.inner + kConvolvedTokens, a.extent.inner); at.inner < end; ++at.inner)
    a.y[at].set(channel, a.output(at, channel));
}

}  // namespace kernlet::kernels::convolve
