// Matmul for a few tokens of 16 bits, where the job is to stream weights at the speed of memory and to end soon.
//
// A block takes a range of rows. The warps of a row group take the steps along K round-robin (sliced-K), and the groups
// take the slabs round-robin. In a round, a warp holds its step of x in registers and passes over its slabs, which
// arrive through its own cp.async pipeline. The accumulators stay in shared memory between rounds, so a block may have
// any height. The warps meet only in the epilogue, to add those in a fixed order.
#pragma once

#include "plugins/families/matmul/kernels/decoders/decoders.cuh"
#include "plugins/families/matmul/kernels/epilogue.cuh"
#include "plugins/families/matmul/kernels/octets.cuh"
#include "plugins/families/matmul/kernels/warp_steps_layout.hpp"

namespace kernlet::kernels::matmul_warp_steps {

using Arguments = WarpStepsArguments;

// A warp's step of x, on its way through shared memory to B fragments.
template <class Arch>
struct XStep {
  const MatmulArguments& args;
  const WorkTile& tile;
  u8* staged;
  uint4 fragments[kStepColumns / kRunLength];

  // It makes a group of its own. Every block reads the same x, which is much faster through the L1 cache.
  __device__ __forceinline__ void fetch(int step) const {
    const int column = step * kStepColumns + ptx::lane_index() * 8;
    const u16* from = static_cast<const u16*>(args.x) + tile.first_token * args.x_stride + column;
    u8* to = staged + threadIdx.x % kWarpSize * 16;
    const int tokens = step * kStepColumns < static_cast<int>(args.columns) ? tile.tokens : 0;
#pragma unroll 1
    for (int token = 0; token < tokens; ++token, from += args.x_stride, to += kStagedTokenBytes)
      ptx::cp_async_ca_16<Arch>(to, from, column < static_cast<int>(args.columns));
    ptx::cp_async_commit_group<Arch>();
  }

  // A token past the end repeats the last.
  __device__ __forceinline__ void read() {
    const int lane = ptx::lane_index();
    const u8* own = staged + min(lane % 8, tile.tokens - 1) * kStagedTokenBytes + lane / 8 * 16;
#pragma unroll
    for (int run = 0; run < kStepColumns / kRunLength; ++run) fragments[run] = ptx::ldmatrix_x4(own + 64 * run);
  }
};

// The partial sums are C fragments, indexed by slab, slice, pair of tokens and quad.
__device__ __forceinline__ u32 partial_index(const Arguments& args, u32 slab, u32 slice, u32 pair, u32 quad) {
  return ((slab * args.k_slices + slice) * args.token_pairs + pair) * 8 + quad;
}

// A thread adds up one fragment over the slices, and stores its outputs.
template <MatmulTile kTile>
__device__ __forceinline__ void epilogue(const Arguments& args, const WorkTile& tile, const float4* partials) {
  const u32 count = divide_up<u32>(tile.rows, kMmaRows) * args.token_pairs * 8;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < count; index += blockDim.x) {
    const u32 slab = args.token_pairs == 1 ? index / 8 : index / 8 / args.token_pairs;
    const u32 pair = index / 8 - slab * args.token_pairs;
    const float4* own = partials + partial_index(args, slab, 0, pair, index % 8);
    float4 sum = own[0];
#pragma unroll
    for (int slice = 1; slice < kTile.warps; ++slice) {
      if (slice < args.k_slices) sum = sum + own[slice * args.token_pairs * 8];
    }
    const auto row = static_cast<int>(slab * kMmaRows + index % 8);
#pragma unroll 1
    for (int token = 2 * pair; token < min(2 * pair + 2, static_cast<u32>(tile.tokens));
         ++token, sum = {sum.y, 0, sum.w, 0}) {
      if (row < tile.rows) tile.store_output(args.matmul, token, row, sum.x);
      if (row + 8 < tile.rows) tile.store_output(args.matmul, token, row + 8, sum.z);
    }
  }
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  static_assert(Arch::kAsyncCopy, "without cp.async nothing would be fetched ahead");
  static_assert(kTile.tokens == kMmaTokens, "x is one B fragment wide");
  using Layout = DecoderLayout<Format>;
  extern __shared__ __align__(128) u8 shared_bytes[];
  const MatmulArguments& matmul = args.matmul;
  const WorkTile tile = WorkTile::of_whole_rows(matmul, blockIdx.x);
  const u32 lane = threadIdx.x % kWarpSize;
  const int warp = ptx::warp_index();
  const auto group = static_cast<int>(warp * args.slice_multiplier >> 16);
  const int slice = warp - group * args.k_slices;
  const int first_row = group * kMmaRows;
  const int row_stride = args.row_groups * kMmaRows;
  const int steps = first_row < tile.rows ? divide_up<u32>(matmul.columns, kStepColumns) : 0;

  auto& tables = *reinterpret_cast<typename Layout::Tables*>(shared_bytes);
  auto& own = *reinterpret_cast<WarpStepsStages<Format>*>(shared_bytes + args.warps_at + warp * args.warp_bytes);
  auto* partials = reinterpret_cast<float4*>(shared_bytes + args.partials_at);
  XStep<Arch> x{matmul, tile, reinterpret_cast<u8*>(&own + 1)};
  const SlabLoader<Arch, Format> loader(matmul, tile.first_row, tile.rows);
  Decoder<Arch, Format, T> decoder(matmul, tables, own.scratch);

  // The fetches run two slabs ahead of the mainloop, and the scales that lie apart one. Past the end they commit empty
  // groups, which keeps the count of cp_async_wait_group right.
  struct Position {
    int row;
    int step;
  } ahead{first_row, slice};
  const auto next_of = [&](const Position& at) -> Position {
    return at.row + row_stride < tile.rows ? Position{at.row + row_stride, at.step}
                                           : Position{first_row, at.step + args.k_slices};
  };
  const auto fetch_next = [&](int stage) {
    if (ahead.step < steps) loader.template fetch<true>(own.stages[stage], ahead.row, ahead.step, true);
    ptx::cp_async_commit_group<Arch>();
    ahead = next_of(ahead);
  };
  const auto fetch_scales = [&](const Position& at) {
    decoder.fetch_scales(ScaleRows(matmul, tile.first_row + at.row, tile.rows - at.row), at.step);
  };

  // Prologue. The host uses PDL only if the weights are ready, and otherwise x need not wait.
  if (!matmul.weights_ready) x.fetch(slice);
  fetch_scales(ahead);
  fetch_next(0);
  fetch_next(1);
  if constexpr (Format::kTableSize > 0) decoder.fill_tables(matmul.w, tables, blockDim.x);
  ptx::griddep_wait<Arch>();
  if (matmul.weights_ready) x.fetch(slice);
  if (matmul.bias != nullptr && threadIdx.x < tile.rows)
    ptx::prefetch_l1(static_cast<const u8*>(matmul.bias) +
                     (tile.first_row + threadIdx.x) * value_bytes(matmul.bias_dtype));
  if constexpr (Format::kTableSize > 0) __syncthreads();

  // Mainloop.
  int stage = 0;
#pragma unroll 1
  for (Position at{first_row, slice}; at.step < steps; stage ^= 1) {
    ptx::cp_async_wait_group<Arch, 1>();
    loader.mend(&own.stages[stage], at.row, kMmaRows, at.step);
    __syncwarp();
    const auto packed = loader.packed(own.stages[stage], at.step);
    decoder.prepare(packed, at.step);
    const Position next = next_of(at);
    fetch_scales(next);

    // As much is decoded as the registers hold, while the first x may still be on its way.
    constexpr int kEarlyKTiles = kKTilesPerStep - 1;
    WeightFragments weights[kKTilesPerStep];
#pragma unroll
    for (int k_tile = 0; k_tile < kEarlyKTiles; ++k_tile) {
      decoder.decode(packed, k_tile, weights[k_tile]);
#pragma unroll
      for (int i = 0; i < kKTileColumns / 4; ++i) ptx::keep_in_register(weights[k_tile].pairs[i % 2][i / 2]);
    }
    if (at.row == first_row) {
      if (at.step == slice && matmul.weights_ready) ptx::cp_async_wait_group<Arch, 0>();
      __syncwarp();
      x.read();
    }

    float4& sum = partials[partial_index(args, at.row / kMmaRows, slice, lane % 4, lane / 4)];
    const bool has_tokens = lane % 4 < args.token_pairs;
    float4 acc[2] = {has_tokens && at.step != slice ? sum : float4{}};  // Two chains of mmas hide each other's latency.
#pragma unroll
    for (int run = 0; run < kStepColumns / kRunLength; ++run) {
      if (run == 2 * kEarlyKTiles) decoder.decode(packed, kEarlyKTiles, weights[kEarlyKTiles]);
      const uint4& b = x.fragments[run];
      ptx::mma<Arch, T>(acc[0], weights[run / 2].fragment(run % 2 * 2), b.x, b.y);
      ptx::mma<Arch, T>(acc[1], weights[run / 2].fragment(run % 2 * 2 + 1), b.z, b.w);
    }
    if (has_tokens) sum = acc[0] + acc[1];
    __syncwarp();  // Every lane has read the stage, the scratch and x before they are refilled.
    if (at.row == first_row) x.fetch(at.step + args.k_slices);
    fetch_next(stage);
    at = next;
  }
  ptx::cp_async_wait_group<Arch, 0>();
  __syncthreads();
  epilogue<kTile>(args, tile, partials);
}

}  // namespace kernlet::kernels::matmul_warp_steps
