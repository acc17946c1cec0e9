// Matmul by quantized weights on the mma of Turing, Ampere and Ada. Each warp decodes a slab of its own and multiplies
// it by all of the tile's tokens, which the block brings in a box at a time. Groups of warps may take turns along K.
#pragma once

#include "plugins/families/matmul/kernels/box_copier.cuh"
#include "plugins/families/matmul/kernels/decoders/decoders.cuh"
#include "plugins/families/matmul/kernels/output.cuh"

namespace kernlet::kernels::matmul_warp_slabs {

using Arguments = MatmulArguments;

// The turns' sums are added in a fixed order.
template <class Arch, MatmulTile kTile, class Shared>
__device__ __forceinline__ void write_outputs(const Arguments& a, const BlockPart& part, Shared& shared, int turn,
                                              int row, const float (&sums)[kTile.tokens / 2]) {
  constexpr int kFours = kTile.rows / 4;
  __syncthreads();
  spread(shared.sums[turn], row, sums);
  __syncthreads();
#pragma unroll 1
  for (int four = threadIdx.x; four < part.tokens * kFours; four += kTile.threads()) {
    float4 total = {};
#pragma unroll
    for (const auto& each : shared.sums)
      total = total + reinterpret_cast<const float4*>(each[four / kFours])[four % kFours];
    finish_four<Arch>(a, part, four / kFours, four % kFours * 4, total);
  }
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = WarpSlabsShared<Format, kTile>;
  constexpr int kStages = Shared::kStages;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  static_assert(kTile.warps == kTile.rows / kMmaRows * kTile.depth, "a warp for each slab and turn");
  static_assert(kStages >= 2 && kStages <= kKTilesPerStep, "a step's weights land with the boxes of the step before");
  static_assert(Arch::kAsyncCopy ? kTile.slabs == 2 : kTile.slabs == 1 && kStages == 2,
                "registers hold what comes next");
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const BlockPart part = BlockPart::of_block(a, blockIdx.x, kTile.tokens);
  if (part.tokens == 0) return;

  const int columns = static_cast<int>(a.columns);
  const int steps = divide_up(columns, kStepColumns);
  const int warp = ptx::warp_index();
  const int turn = warp * kMmaRows / kTile.rows;
  const int row = warp * kMmaRows % kTile.rows;
  auto& stored_steps = shared.rings.stored.slabs[warp];
  const Slab<Arch, Format> slab(a, part.first_weight_row(a) + row, part.rows - row);
  const OwnRows own_rows(a, part.first_weight_row(a) + row, part.rows - row);
  Decoder<Arch, Format, T> decoder(a, shared.rings.stored.tables, shared.rings.stored.decoded[warp]);
  typename Slab<Arch, Format>::Held held_slab;

  using Copier = BoxCopier<Arch, kTile.threads(), SwizzledTile<kTile.tokens, kKTileBytes>>;
  const Copier x(static_cast<const T*>(a.x) + part.first_token * a.x_stride, 2 * a.x_stride, part.tokens, 2 * columns);
  typename Copier::Held held_x[kTile.depth];
  int next_box = 0;
  const auto start_inputs = [&](int stage) {
    const int first = next_box / kKTilesPerStep * kKTilesPerStep * kTile.depth + next_box % kKTilesPerStep;
#pragma unroll
    for (int each = 0; each < kTile.depth; ++each)
      x.start(shared.rings.inputs[stage][each], 0, (first + each * kKTilesPerStep) * kKTileBytes, held_x[each]);
    ptx::cp_async_commit_group<Arch>();
    ++next_box;
  };
  const auto land_inputs = [&](int stage) {
#pragma unroll
    for (int each = 0; each < kTile.depth; ++each) x.land(shared.rings.inputs[stage][each], held_x[each]);
  };

  slab.fetch(stored_steps[0], turn, held_slab);
  decoder.fetch_scales(own_rows, turn);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    start_inputs(stage);
    land_inputs(stage);
  }
  decoder.fill_tables(a.w, shared.rings.stored.tables, kTile.threads());

  float sums[kTile.tokens / 2] = {};
  int stage = 0;
  int free_stage = kStages - 1;
  int slot = 0;
#pragma unroll 1
  for (int step = turn; step - turn < steps; step += kTile.depth, slot = (slot + 1) % kTile.slabs) {
    __syncwarp();
    slab.land(stored_steps[slot], held_slab);
    const auto stored = slab.stored(stored_steps[slot], step);
#pragma unroll 1
    for (int box = 0; box < kKTilesPerStep; ++box) {
      ptx::cp_async_wait_group<Arch, kStages - 2>();
      __syncthreads();
      if (box == 0) {
        decoder.prepare(stored, step);
        if (step + kTile.depth < steps) {
          slab.fetch(stored_steps[(slot + 1) % kTile.slabs], step + kTile.depth, held_slab);
          decoder.fetch_scales(own_rows, step + kTile.depth);
        }
      }
      start_inputs(free_stage);
      if (step < steps) {
        BoxPairs weights;
        decoder.decode(stored, box, weights);
        multiply_by_mma<Arch, T>(weights, shared.rings.inputs[stage][turn], sums);
      }
      land_inputs(free_stage);
      free_stage = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }
  ptx::cp_async_wait_group<Arch, 0>();
  write_outputs<Arch, kTile>(a, part, shared, turn, row, sums);
}

}  // namespace kernlet::kernels::matmul_warp_slabs
