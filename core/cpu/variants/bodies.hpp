// Makes a variant from a vector layer. prelude.hpp says where this is included.
#pragma once

#include "core/cpu/compress/brick_kernel.hpp"
#include "core/cpu/compress/chunk_kernel.hpp"
#include "core/cpu/matmul/float_kernels.hpp"
#include "core/cpu/matmul/integer_kernels.hpp"
#include "core/cpu/optimize/block_kernel.hpp"
#include "core/cpu/quantize/encode_kernel.hpp"
#include "core/cpu/quantize/expand_kernel.hpp"
#include "core/cpu/sparse/row_kernels.hpp"
#include "core/formats/search/lanes.hpp"

namespace kernlet::cpu {

// `Integers` is the layer for the products of bytes.
template <class V, InstructionSet kNeeds, class Integers = V>
consteval Variant variant_of(const char* name) {
  using Lanes = search::Lanes<V>;
  Variant variant{.name = name,
                  .needs = kNeeds,
                  .lanes = V::kLanes,
                  .widen = Conversions<V>::widen,
                  .narrow = Conversions<V>::narrow,
                  .expand = ExpandKernel<V>::expand,
                  .encoder_for = nullptr,
                  .search = {Lanes::add_sums, Lanes::solve, Lanes::round_run, Lanes::find_points},
                  .floats = FloatKernels<V>::kLoops,
                  .integer_loops_for = nullptr,
                  .codec = ChunkKernel<V>::kCodec,
                  .bricks = BrickKernel<V>::kLoops,
                  .sparse_floats = RowKernels<V, float>::kLoops,
                  .sparse_doubles = RowKernels<V, double>::kLoops,
                  .step_block = BlockKernel<V>::step};
  if constexpr (kNeeds != InstructionSet::kScalar) {
    variant.encoder_for = encoder_for<V>;
    variant.integer_loops_for = integer_loops_for<Integers>;
  }
  return variant;
}

}  // namespace kernlet::cpu
