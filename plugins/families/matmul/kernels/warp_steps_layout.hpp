// The arguments and shared memory of matmul_warp_steps, which the host sizes for each launch.
//
// Shared memory holds the decoder's tables, then each warp's stages, scratch and step of x, and then the partial sums.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"

namespace kernlet::kernels {

// The padding puts eight tokens in different banks.
constexpr int kStagedTokenBytes = 2 * kStepColumns + 16;

template <class Format>
struct WarpStepsStages {
  typename DecoderLayout<Format>::Stage stages[2];
  typename DecoderLayout<Format>::Scratch scratch;
};

struct WarpStepsArguments {
  int k_slices;
  u32 slice_multiplier;  // A warp's index times this, over 2^16, is its index over k_slices.
  int row_groups;
  int token_pairs;
  u32 warps_at;
  u32 warp_bytes;
  u32 partials_at;
  MatmulArguments matmul;
};

}  // namespace kernlet::kernels
