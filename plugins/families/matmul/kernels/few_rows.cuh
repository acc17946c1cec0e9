// Matmul for a few rows of input, where the job is to stream weights at the speed of memory.
//
// A block takes a range of weight rows and all of K. Its warps take the steps along K round-robin (sliced-K), and
// synchronize only in the epilogue, to add their accumulators in a fixed order. Within a step a warp holds x in
// registers and passes over the block's rows in slabs of 16, which arrive through its own cp.async pipeline. The
// weights are the mma's A operand, its 16-row side.
//
// The format is a SpanDecoder<Arch, Layout, T, MatmulTile>, where Layout gives its shared memory and kSpan:
//   fill_tables()               by the whole block, once
//   fetch(stage, row, column)   starts copying a slab as it is stored; outside the matrix it must give finite values
//   read(stage, row, column)    after this lane's copies are complete: moves the slab to registers
//   fragment(slab, chunk, half) the A fragment for columns 32 * chunk + 8 * (lane % 4) + 4 * half and the next three
//   scale(slab, span)           what the sums over kSpan columns are multiplied by, in f32, for the lane's two rows
#pragma once

#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/families/matmul/kernels/span_decoder.cuh"

namespace kernlet::kernels::matmul_few_rows {

using Arguments = FewRowsArguments;

// A warp's B fragments for one step. Lane (g, t) holds columns 8t to 8t + 7 of each chunk for token g of each group.
// The order of k inside an mma is free as long as both operands agree, so these need no shuffling.
template <class T, MatmulTile kTile>
struct XFragments {
  static constexpr int kGroups = kTile.tokens / kMmaTokens;
  static constexpr int kChunks = kTile.columns_per_step / kChunkColumns;

  __device__ __forceinline__ XFragments(const MatmulArguments& args, const WorkTile& tile) {
    const int token = ptx::lane_index() / 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int own = token + group * kMmaTokens;
      rows[group] =
          static_cast<const T*>(args.x) + (tile.first_token + own) * args.x_stride + ptx::lane_index() % 4 * 8;
      lengths[group] = own < tile.tokens ? static_cast<int>(args.columns) : 0;
    }
  }

  __device__ __forceinline__ void load(int chunk, int step_column) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      values[group][chunk] = ptx::ld_global_v4_or_zero(rows[group] + step_column + chunk * kChunkColumns,
                                                       chunk * kChunkColumns < lengths[group] - step_column);
    }
  }

  const T* rows[kGroups];
  int lengths[kGroups];
  uint4 values[kGroups][kChunks];
};

// Multiplies one slab by one step of x. Each span is summed unscaled, and then scaled into the accumulators.
// `after_chunk` runs when a chunk of x has had its last use for this slab.
template <class Arch, int kSpan, class T, MatmulTile kTile, class SlabDecoder, class AfterChunk>
__device__ __forceinline__ void mma_slab(const SlabDecoder& decoder, const typename SlabDecoder::Slab& slab,
                                         const XFragments<T, kTile>& x, float4 (&acc)[kTile.tokens / kMmaTokens],
                                         const AfterChunk& after_chunk) {
  constexpr int kGroups = kTile.tokens / kMmaTokens;
  constexpr int kChunksPerSpan = kSpan / kChunkColumns;
#pragma unroll
  for (int span = 0; span < kTile.columns_per_step / kSpan; ++span) {
    float4 unscaled[kGroups] = {};
#pragma unroll
    for (int chunk = span * kChunksPerSpan; chunk < (span + 1) * kChunksPerSpan; ++chunk) {
      const uint4 first = decoder.fragment(slab, chunk, 0);
      const uint4 second = decoder.fragment(slab, chunk, 1);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4& input = x.values[group][chunk];
        ptx::mma<Arch, T>(unscaled[group], first, input.x, input.y);
        ptx::mma<Arch, T>(unscaled[group], second, input.z, input.w);
      }
      after_chunk(chunk);
    }
    const float2 scale = decoder.scale(slab, span);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float4& partial = unscaled[group];
      float4& sum = acc[group];
      sum = {fmaf(partial.x, scale.x, sum.x), fmaf(partial.y, scale.x, sum.y), fmaf(partial.z, scale.y, sum.z),
             fmaf(partial.w, scale.y, sum.w)};
    }
  }
}

// Each warp writes its accumulators over its own stages, and then one thread reduces each output over the warps.
template <MatmulTile kTile, class Warp>
__device__ __forceinline__ void epilogue(const MatmulArguments& args, const WorkTile& tile, Warp* warps, Warp& own,
                                         const float4 (&acc)[kTile.rows / kMmaRows][kTile.tokens / kMmaTokens]) {
#pragma unroll
  for (int slab = 0; slab < kTile.rows / kMmaRows; ++slab) {
#pragma unroll
    for (int group = 0; group < kTile.tokens / kMmaTokens; ++group)
      store_transposed(&own.partials[group * kMmaTokens], slab * kMmaRows, acc[slab][group]);
  }
  __syncthreads();
#pragma unroll 1
  for (int output = threadIdx.x; output < tile.tokens * kTile.rows; output += kTile.threads()) {
    const int token = output / kTile.rows;
    const int row = output % kTile.rows;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kTile.warps; ++warp) sum += warps[warp].partials[token][row];
    if (row < tile.rows) tile.store_output(args, token, row, sum);
  }
}

template <class Arch, class Layout, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& all) {
  using Shared = FewRowsShared<Layout, kTile>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  constexpr int kSlabs = kTile.rows / kMmaRows;
  constexpr int kColumnsPerRound = kTile.warps * kTile.columns_per_step;
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);

  const int matrix = blockIdx.x < all.first_blocks[1] ? 0 : (blockIdx.x < all.first_blocks[2] ? 1 : 2);
  const MatmulArguments& args = all.matrices[0];
  const MatmulArguments& product = all.matrices[matrix];
  const WorkTile tile = WorkTile::of_block(product, blockIdx.x - all.first_blocks[matrix], kTile.tokens);
  const int columns = static_cast<int>(args.columns);
  const int last_slab_row = (tile.rows - 1) / kMmaRows * kMmaRows;
  const int warp = ptx::warp_index();
  auto& own = shared.warps[warp];
  SpanDecoder<Arch, Layout, T, kTile> decoder(args, product.w, tile, shared.tables);

  // Prologue: fill the pipeline and the tables. Fetches run `stages` slabs ahead of the mainloop, in its order. Past
  // the end of K they commit empty groups, which keeps the count of cp_async_wait_group right.
  int fetch_row = last_slab_row;
  int fetch_column = warp * kTile.columns_per_step;
  const auto fetch_next = [&](int stage) {
    if (fetch_column < columns) decoder.fetch(own.stages[stage], fetch_row, fetch_column);
    ptx::cp_async_commit_group<Arch>();
    fetch_column += fetch_row == 0 ? kColumnsPerRound : 0;
    fetch_row = fetch_row == 0 ? last_slab_row : fetch_row - kMmaRows;
  };
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages; ++stage) fetch_next(stage);
  decoder.fill_tables();

  // PDL wait. Only weights were read so far, and the host uses PDL only if they are ready.
  ptx::griddep_wait<Arch>();
  XFragments<T, kTile> x(args, tile);
#pragma unroll
  for (int chunk = 0; chunk < x.kChunks; ++chunk) x.load(chunk, warp * kTile.columns_per_step);
  __syncthreads();  // The tables are filled.

  // Mainloop.
  float4 acc[kSlabs][kTile.tokens / kMmaTokens] = {};
  int stage = 0;
#pragma unroll 1
  for (int column = warp * kTile.columns_per_step; column < columns; column += kColumnsPerRound) {
    // Slabs go downwards, so that slab 0 is last however many there are, and loads the next step's x as it goes.
#pragma unroll
    for (int slab = kSlabs - 1; slab >= 0; --slab) {
      if (slab > 0 && slab * kMmaRows > last_slab_row) continue;
      ptx::cp_async_wait_group<Arch, kTile.stages - 1>();
      const auto weights = decoder.read(own.stages[stage], slab * kMmaRows, column);
      __syncwarp();  // Every lane has read the stage before it is refilled.
      fetch_next(stage);
      stage = stage + 1 == kTile.stages ? 0 : stage + 1;
      mma_slab<Arch, Layout::kSpan>(decoder, weights, x, acc[slab], [&](int chunk) {
        if (slab == 0) x.load(chunk, column + kColumnsPerRound);
      });
    }
  }
  epilogue<kTile>(product, tile, shared.warps, own, acc);
}

}  // namespace kernlet::kernels::matmul_few_rows
