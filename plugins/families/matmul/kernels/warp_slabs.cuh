// Matmul by quantized weights on the mma of Turing, Ampere and Ada. Each warp loads and decodes a slab of its own, 16
// rows, and multiplies it by all of the tile's tokens. The whole block loads x, a k-tile at a time, through a
// multistage cp.async pipeline. Groups of warps may take the steps along K round-robin (sliced-K).
#pragma once

#include "plugins/families/matmul/kernels/decoders/decoders.cuh"
#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/families/matmul/kernels/tile_copier.cuh"

namespace kernlet::kernels::matmul_warp_slabs {

using Arguments = MatmulArguments;

// Adds the K slices' accumulators in a fixed order, and stores y.
template <class Arch, MatmulTile kTile, class Shared>
__device__ __forceinline__ void epilogue(const Arguments& args, const WorkTile& tile, Shared& shared, int slice,
                                         int row, const float (&acc)[kTile.tokens / 2]) {
  constexpr int kVectorsPerToken = kTile.rows / 4;
  __syncthreads();  // The partial sums overwrite the stages.
  store_transposed(shared.partials[slice], row, acc);
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.tokens * kVectorsPerToken; i += kTile.threads()) {
    float4 total = {};
#pragma unroll
    for (const auto& each : shared.partials)
      total = total + reinterpret_cast<const float4*>(each[i / kVectorsPerToken])[i % kVectorsPerToken];
    store_output_x4<Arch>(args, tile, i / kVectorsPerToken, i % kVectorsPerToken * 4, total);
  }
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Shared = WarpSlabsShared<Format, kTile>;
  constexpr int kStages = Shared::kStages;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  static_assert(kTile.warps == kTile.rows / kMmaRows * kTile.k_slices, "a warp for each slab and K slice");
  static_assert(kStages >= 2 && kStages <= kKTilesPerStep, "a step's weights must arrive during the step before");
  static_assert(Arch::kAsyncCopy ? kTile.packed_stages == 2 : kTile.packed_stages == 1 && kStages == 2,
                "without cp.async, registers hold the next stage");
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const WorkTile tile = WorkTile::of_block(args, blockIdx.x, kTile.tokens);
  if (tile.tokens == 0) return;

  const int columns = static_cast<int>(args.columns);
  const int steps = divide_up(columns, kStepColumns);
  const int warp = ptx::warp_index();
  const int slice = warp * kMmaRows / kTile.rows;
  const int row = warp * kMmaRows % kTile.rows;
  auto& packed_stages = shared.buffers.decoding.slabs[warp];
  const SlabLoader<Arch, Format> slab(args, tile.first_weight_row(args) + row, tile.rows - row);
  const ScaleRows scale_rows(args, tile.first_weight_row(args) + row, tile.rows - row);
  Decoder<Arch, Format, T> decoder(args, shared.buffers.decoding.tables, shared.buffers.decoding.scratch[warp]);
  typename SlabLoader<Arch, Format>::Registers slab_registers;

  // A stage of x has one k-tile for each K slice.
  using Copier = TileCopier<Arch, kTile.threads(), SwizzledTile<kTile.tokens, kKTileBytes>>;
  const Copier x(static_cast<const T*>(args.x) + tile.first_token * args.x_stride, 2 * args.x_stride, tile.tokens,
                 2 * columns);
  typename Copier::Registers x_registers[kTile.k_slices];
  int next_k_tile = 0;
  const auto fetch_x = [&](int stage) {
    const int first = next_k_tile / kKTilesPerStep * kKTilesPerStep * kTile.k_slices + next_k_tile % kKTilesPerStep;
#pragma unroll
    for (int each = 0; each < kTile.k_slices; ++each)
      x.fetch(shared.buffers.x[stage][each], 0, (first + each * kKTilesPerStep) * kKTileBytes, x_registers[each]);
    ptx::cp_async_commit_group<Arch>();
    ++next_k_tile;
  };
  const auto store_x = [&](int stage) {
#pragma unroll
    for (int each = 0; each < kTile.k_slices; ++each) x.store(shared.buffers.x[stage][each], x_registers[each]);
  };

  // Prologue: start the first step of weights and all but one stage of x, and fill the tables.
  slab.fetch(packed_stages[0], slice, slab_registers);
  decoder.fetch_scales(scale_rows, slice);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    fetch_x(stage);
    store_x(stage);
  }
  decoder.fill_tables(args.w, shared.buffers.decoding.tables, kTile.threads());

  // Mainloop. Every slice makes the same number of rounds, since all warps load x and pass the barriers.
  float acc[kTile.tokens / 2] = {};
  int stage = 0;
  int free_stage = kStages - 1;
  int packed_stage = 0;
#pragma unroll 1
  for (int step = slice; step - slice < steps;
       step += kTile.k_slices, packed_stage = (packed_stage + 1) % kTile.packed_stages) {
    __syncwarp();
    slab.store(packed_stages[packed_stage], slab_registers);
    const auto packed = slab.packed(packed_stages[packed_stage], step);
#pragma unroll 1
    for (int k_tile = 0; k_tile < kKTilesPerStep; ++k_tile) {
      ptx::cp_async_wait_group<Arch, kStages - 2>();
      __syncthreads();  // `stage` is complete, and every warp has finished with `free_stage`.
      if (k_tile == 0) {
        decoder.prepare(packed, step);
        if (step + kTile.k_slices < steps) {
          slab.fetch(packed_stages[(packed_stage + 1) % kTile.packed_stages], step + kTile.k_slices, slab_registers);
          decoder.fetch_scales(scale_rows, step + kTile.k_slices);
        }
      }
      fetch_x(free_stage);
      if (step < steps) {
        WeightFragments weights;
        decoder.decode(packed, k_tile, weights);
        mma_k_tile<Arch, T>(weights, shared.buffers.x[stage][slice], acc);
      }
      store_x(free_stage);
      free_stage = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

  // Epilogue. No copy may be in flight when it reuses the shared memory.
  ptx::cp_async_wait_group<Arch, 0>();
  epilogue<Arch, kTile>(args, tile, shared, slice, row, acc);
}

}  // namespace kernlet::kernels::matmul_warp_slabs
