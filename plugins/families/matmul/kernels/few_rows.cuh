// Matmul for a few rows of input, where the job is to stream weights at the speed of memory.
//
// A block takes a run of weight rows and all of K. Its warps take turns along K, a step of MatmulTile::columns each,
// and meet only at the end, to add their sums in a fixed order. Within a step a warp holds x in registers and passes
// over the block's rows in slabs of 16, which arrive through a ring of its own. Weights are on the 16-row side of the
// mma.
//
// The format is a SpanDecoder<Arch, Layout, T, MatmulTile>, where Layout gives its shared memory and kSpan:
//   fill_tables()               by the whole block, once
//   fetch(stage, row, column)   starts copying a slab as it is stored; outside the matrix it must give finite values
//   read(stage, row, column)    after this lane's copies have landed: moves the slab to registers
//   fragment(slab, chunk, half) the mma operand for columns 32 * chunk + 8 * (lane % 4) + 4 * half and the next three
//   scale(slab, span)           what the sums over kSpan columns are multiplied by, in f32, for the lane's two rows
#pragma once

#include "plugins/families/matmul/kernels/nibble_decoder.cuh"
#include "plugins/families/matmul/kernels/output.cuh"

namespace kernlet::kernels::matmul_few_rows {

using Arguments = MatmulArguments;

// A warp's x for one step. Lane (g, t) holds columns 8t to 8t + 7 of each chunk for token g of each group. The order
// of k inside an mma is free as long as both operands agree, so these need no shuffling.
template <class T, MatmulTile kTile>
struct Inputs {
  static constexpr int kGroups = kTile.tokens / kTokenGroup;
  static constexpr int kChunks = kTile.columns / kChunkColumns;

  __device__ __forceinline__ Inputs(const Arguments& a, const BlockPart& part) {
    const int token = ptx::lane_index() / 4;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int own = token + group * kTokenGroup;
      rows[group] = static_cast<const T*>(a.x) + (part.first_token + own) * a.x_stride + ptx::lane_index() % 4 * 8;
      lengths[group] = own < part.tokens ? static_cast<int>(a.columns) : 0;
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

// Adds one slab's products to its sums. `after_chunk` runs when a chunk of x has had its last use for this slab.
template <class Arch, int kSpan, class T, MatmulTile kTile, class Weights, class AfterChunk>
__device__ __forceinline__ void multiply_slab(const Weights& decoder, const typename Weights::Slab& slab,
                                              const Inputs<T, kTile>& x, float4 (&sums)[kTile.tokens / kTokenGroup],
                                              const AfterChunk& after_chunk) {
  constexpr int kGroups = kTile.tokens / kTokenGroup;
  constexpr int kChunksPerSpan = kSpan / kChunkColumns;
#pragma unroll
  for (int span = 0; span < kTile.columns / kSpan; ++span) {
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
      const float4& part = unscaled[group];
      float4& sum = sums[group];
      sum = {fmaf(part.x, scale.x, sum.x), fmaf(part.y, scale.x, sum.y), fmaf(part.z, scale.y, sum.z),
             fmaf(part.w, scale.y, sum.w)};
    }
  }
}

// Each warp leaves its sums where its ring was, and then each output is added up by one thread.
template <MatmulTile kTile, class Warp>
__device__ __forceinline__ void write_outputs(const Arguments& a, const BlockPart& part, Warp* warps, Warp& own,
                                              const float4 (&sums)[kTile.rows / kMmaRows][kTile.tokens / kTokenGroup]) {
#pragma unroll
  for (int slab = 0; slab < kTile.rows / kMmaRows; ++slab) {
#pragma unroll
    for (int group = 0; group < kTile.tokens / kTokenGroup; ++group)
      spread(&own.sums[group * kTokenGroup], slab * kMmaRows, sums[slab][group]);
  }
  __syncthreads();
#pragma unroll 1
  for (int output = threadIdx.x; output < part.tokens * kTile.rows; output += kTile.threads()) {
    const int token = output / kTile.rows;
    const int row = output % kTile.rows;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kTile.warps; ++warp) sum += warps[warp].sums[token][row];
    if (row < part.rows) part.finish(a, token, row, sum);
  }
}

template <class Arch, class Layout, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = FewRowsShared<Layout, kTile>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  constexpr int kSlabs = kTile.rows / kMmaRows;
  constexpr int kColumnsPerTurn = kTile.warps * kTile.columns;
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);

  const BlockPart part = BlockPart::of_block(a, blockIdx.x, kTile.tokens);
  const int columns = static_cast<int>(a.columns);
  const int last_slab_row = (part.rows - 1) / kMmaRows * kMmaRows;
  const int warp = ptx::warp_index();
  auto& own = shared.warps[warp];
  SpanDecoder<Arch, Layout, T, kTile> decoder(a, part, shared.tables);

  // Fetches run `stages` slabs ahead of the products, in the same order. Past the end they commit empty groups.
  int fetch_row = last_slab_row;
  int fetch_column = warp * kTile.columns;
  const auto fetch_next = [&](int stage) {
    if (fetch_column < columns) decoder.fetch(own.ring[stage], fetch_row, fetch_column);
    ptx::cp_async_commit_group<Arch>();
    fetch_column += fetch_row == 0 ? kColumnsPerTurn : 0;
    fetch_row = fetch_row == 0 ? last_slab_row : fetch_row - kMmaRows;
  };
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages; ++stage) fetch_next(stage);
  decoder.fill_tables();

  // Only weights were read so far, and the caller has promised that they are ready.
  ptx::griddep_wait<Arch>();
  Inputs<T, kTile> x(a, part);
#pragma unroll
  for (int chunk = 0; chunk < x.kChunks; ++chunk) x.load(chunk, warp * kTile.columns);
  __syncthreads();

  float4 sums[kSlabs][kTile.tokens / kTokenGroup] = {};
  int stage = 0;
#pragma unroll 1
  for (int column = warp * kTile.columns; column < columns; column += kColumnsPerTurn) {
    // Downwards, so that slab 0 is last however many there are, and can refill x as it frees it.
#pragma unroll
    for (int slab = kSlabs - 1; slab >= 0; --slab) {
      if (slab > 0 && slab * kMmaRows > last_slab_row) continue;
      ptx::cp_async_wait_group<Arch, kTile.stages - 1>();
      const auto weights = decoder.read(own.ring[stage], slab * kMmaRows, column);
      __syncwarp();
      fetch_next(stage);
      stage = stage + 1 == kTile.stages ? 0 : stage + 1;
      multiply_slab<Arch, Layout::kSpan>(decoder, weights, x, sums[slab], [&](int chunk) {
        if (slab == 0) x.load(chunk, column + kColumnsPerTurn);
      });
    }
  }
  write_outputs<kTile>(a, part, shared.warps, own, sums);
}

}  // namespace kernlet::kernels::matmul_few_rows
