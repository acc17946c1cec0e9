// Matmul by quantized weights on the mma of Turing, Ampere and Ada. Each warp loads and decodes one or two slabs of its
// own, and multiplies them by all of the tile's tokens. The K slices take the steps round-robin. Each has its own
// pipeline of x and its own barrier, so they meet only in the epilogue.
//
// cp.async completes in order, so weights that share it with x could be no further ahead than x is. Their next step
// therefore waits in registers. A tile of many tokens has none to spare, but its last mmas of a step take long enough
// to refill the weights' one stage.
#pragma once

#include "plugins/families/matmul/kernels/decoders/decoders.cuh"
#include "plugins/families/matmul/kernels/tile_copier.cuh"
#include "plugins/families/matmul/kernels/warp_epilogue.cuh"
#include "plugins/families/matmul/kernels/warp_scales.cuh"

namespace kernlet::kernels::matmul_warp_slabs {

using Arguments = WarpTilesArguments;

// A K slice's stages of x.
template <class Arch, class Shared, MatmulTile kTile>
class XPipeline {
  using Stage = typename Shared::XStage;
  static constexpr int kStages = Shared::kStages;
  static constexpr int kThreads = kTile.threads() / kTile.k_slices;
  static_assert(Arch::kAsyncCopy || kStages == 2, "registers hold one stage");

 public:
  static constexpr int kKTiles = Shared::kStageColumns / kKTileColumns;

  __device__ __forceinline__ XPipeline(const MatmulArguments& args, const BlockWork& work, int slice, Shared& shared)
      : copier_(CopiedMatrix{static_cast<const u8*>(args.x) + 2 * work.tile.first_token * args.x_stride,
                             static_cast<u32>(2 * args.x_stride), work.tile.tokens,
                             2 * min(static_cast<int>(args.columns), work.end_step * kStepColumns)}
                    .from(0, 2 * (work.first_step + slice) * kStepColumns),
                shared.buffers.x[slice][0]),
        address_(shared.buffers.x[slice][0], ptx::lane_index() / 16 * 8 + ptx::lane_index() % 8,
                 ptx::lane_index() / 8 % 2),
        slice_(slice) {}

  // Starts all stages but one.
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      free_ = stage * sizeof(Stage);
      fetch(stage);
    }
  }

  // Waits for the stage that has this k-tile of a step, and refills the one that the slice has finished with.
  __device__ __forceinline__ void advance_to(int k_tile) {
    copier_.store(free_);
    ptx::cp_async_wait_group<Arch, kStages - 2>();
    ptx::bar_sync<kThreads>(1 + slice_);
    free_ = offset_;
    offset_ = offset_ == kLast ? 0 : offset_ + sizeof(Stage);
    fetch(k_tile / kKTiles + kStages - 1);
  }

  // A warp without rows or columns only helps to copy x.
  __device__ __forceinline__ void skip_step() {
#pragma unroll 1
    for (int k_tile = 0; k_tile < kKTilesPerStep; k_tile += kKTiles) advance_to(k_tile);
  }

  // Multiplies a k-tile of the step. One ldmatrix loads the B fragments of 16 tokens for one mma's depth.
  template <class T, int kSlabs, int kGroups>
  __device__ __forceinline__ void multiply(int k_tile, const WeightFragments (&weights)[kSlabs],
                                           float4 (&acc)[kSlabs][kGroups]) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int depth = i / (kGroups / 2);
      const int group = i % (kGroups / 2) * 2;
      const uint4 b =
          ptx::ldmatrix_x4(address_.at(offset_ + k_tile % kKTiles * kKTileBytes, group * kMmaTokens, 2 * depth));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::mma<Arch, T>(acc[slab][group], weights[slab].fragment(depth), b.x, b.y);
        ptx::mma<Arch, T>(acc[slab][group + 1], weights[slab].fragment(depth), b.z, b.w);
      }
    }
  }

 private:
  static constexpr u32 kLast = (kStages - 1) * sizeof(Stage);

  // After a step's last stage come the steps of the other slices.
  __device__ __forceinline__ void fetch(int stage) {
    const bool ends_step = (stage + 1) * kKTiles % kKTilesPerStep == 0;
    copier_.fetch(free_, 2 * (Shared::kStageColumns + (ends_step ? (kTile.k_slices - 1) * kStepColumns : 0)));
    ptx::cp_async_commit_group<Arch>();
  }

  TileCopier<Arch, kThreads, Stage> copier_;
  LaneAddress<Stage> address_;
  int slice_;
  u32 offset_ = kLast;
  u32 free_ = 0;
};

// One of a warp's slabs, on its way from global memory to A fragments.
template <class Arch, class Format, class T, MatmulTile kTile>
struct Slab {
  using Loader = SlabLoader<Arch, Format>;
  static constexpr bool kInRegisters = kTile.tokens < 64 || !Arch::kAsyncCopy;

  ScaleRows scale_rows;
  Decoder<Arch, Format, T> decoder;
  typename Loader::Registers registers = {};

  template <class Decoding>
  __device__ __forceinline__ Slab(const MatmulArguments& args, const WorkTile& tile, const WarpPlace<kTile>& place,
                                  int index, Decoding& shared)
      : scale_rows(args, tile.first_weight_row(args) + place.row + index * kMmaRows,
                   tile.rows - place.row - index * kMmaRows),
        decoder(args, shared.tables, shared.scratch[place.warp][index % WarpPlace<kTile>::kSlabs]) {}

  // Starts a step's codes towards the registers, or towards the stage itself.
  template <class Stage>
  __device__ __forceinline__ void fetch_codes(const Loader& loader, Stage& stage, int row, int step, bool is_wanted) {
    if constexpr (kInRegisters) {
      loader.template fetch<kTile.tokens == 16>(registers, row, step, is_wanted);
    } else {
      loader.template fetch<false>(stage, row, step, is_wanted);
    }
  }

  // Works out a step's scales. If they need another gain, the sums so far follow it.
  template <int kGroups>
  __device__ __forceinline__ void prepare(const PackedStep<Format>& packed, int step, float4 (&acc)[kGroups]) {
#pragma unroll 1
    for (bool may_change = !Arch::kBf16;; may_change = false) {
      decoder.prepare(packed, step);
      if (!may_change || decoder.gains.are_right()) return;
      const float2 change = decoder.gains.lower();
#pragma unroll
      for (float4& sums : acc) sums = sums * float4{change.x, change.x, change.y, change.y};
    }
  }
};

// Without bf16 the weights have gains, and x may be a scaled copy.
template <MatmulTile kTile, class Slabs>
__device__ __forceinline__ void undo_gains(const MatmulArguments& args, const WorkTile& tile,
                                           const WarpPlace<kTile>& place, const Slabs& slabs,
                                           typename WarpPlace<kTile>::Accumulators& acc) {
  float2 rows[WarpPlace<kTile>::kSlabs];
#pragma unroll
  for (int i = 0; i < WarpPlace<kTile>::kSlabs; ++i) rows[i] = slabs[i].decoder.gains.inverses();
  TokenScales<kTile> tokens(args, tile, place);
  tokens.load(0);
  tokens.for_each_fragment(
      rows, [&](int i, int group, const float4& own) { acc[i][group] = acc[i][group] * args.scale_factor * own; });
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  using Shared = WarpSlabsShared<Format, kTile>;
  using Place = WarpPlace<kTile>;
  constexpr int kSlabs = Place::kSlabs;
  constexpr bool kIsLarge = kTile.tokens >= 64;
  constexpr bool kInRegisters = Slab<Arch, Format, T, kTile>::kInRegisters;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit this architecture's shared memory");
  static_assert(token_warps(kTile) == 1 && kSlabs <= 2, "a warp takes all tokens, and one or two slabs");
  static_assert(kInRegisters || Shared::kStageColumns == kKTileColumns, "the weights join the last group of x");
  extern __shared__ __align__(128) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const MatmulArguments& matmul = args.matmul;
  if (!matmul.weights_ready) ptx::griddep_wait<Arch>();
  const BlockWork work(args, blockIdx.x);
  const WorkTile& tile = work.tile;
  if (tile.tokens == 0) return;

  const Place place;
  auto& decoding = shared.buffers.decoding;
  auto& packed = decoding.packed[place.warp];
  const SlabLoader<Arch, Format> loader(matmul, tile.first_weight_row(matmul) + place.row,
                                        min(tile.rows - place.row, kTile.warp_rows));
  Slab<Arch, Format, T, kTile> slabs[] = {{matmul, tile, place, 0, decoding}, {matmul, tile, place, 1, decoding}};
  XPipeline<Arch, Shared, kTile> x(matmul, work, place.slice, shared);
  const int first_step = work.first_step + place.slice;
  const auto fetch_codes = [&](int step) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) slabs[i].fetch_codes(loader, packed[i], i * kMmaRows, step, step < work.end_step);
  };
  const auto fetch_scales = [&](int step) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) slabs[i].decoder.fetch_scales(slabs[i].scale_rows, step);
  };

  // Prologue: start the first steps, and fill the tables.
  fetch_codes(first_step);
  fetch_scales(first_step);
  if (matmul.weights_ready) ptx::griddep_wait<Arch>();
  x.start();
  if constexpr (Format::kTableSize > 0) {
    slabs[0].decoder.fill_tables(matmul.w, decoding.tables, kTile.threads());
    __syncthreads();
  }

  // Mainloop. All slices make the same number of rounds, without which racecheck misses the epilogue's barriers.
  typename Place::Accumulators acc = {};
#pragma unroll 1
  for (int step = first_step; step - place.slice < work.end_step; step += kTile.k_slices) {
    if (place.row >= tile.rows || (kTile.k_slices > 1 && step >= work.end_step)) {
      x.skip_step();
      continue;
    }
    if constexpr (kInRegisters) {
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) loader.store(packed[i], slabs[i].registers);
      fetch_codes(step + kTile.k_slices);
    } else {
      ptx::cp_async_wait_group<Arch, 0>();
    }
    loader.mend(packed, 0, kTile.warp_rows, step);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) slabs[i].prepare(loader.packed(packed[i], step), step, acc[i]);
    fetch_scales(step + kTile.k_slices);

#pragma unroll
    for (int k_tile = 0; k_tile < kKTilesPerStep; ++k_tile) {
      WeightFragments weights[kSlabs];
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) slabs[i].decoder.decode(loader.packed(packed[i], step), k_tile, weights[i]);
      if (k_tile + 1 == kKTilesPerStep) {
        __syncwarp();  // Every lane has read the stage and the scratch before they are refilled.
        if (!kInRegisters) fetch_codes(step + kTile.k_slices);
      }
      if (k_tile % x.kKTiles == 0) x.advance_to(k_tile);
      x.template multiply<T>(k_tile, weights, acc);
    }
  }

  // Epilogue.
  const BlockWork last = kIsLarge ? BlockWork::again(args) : work;
  if constexpr (!Arch::kBf16) undo_gains(matmul, last.tile, place, slabs, acc);
  warp_epilogue<Arch>(args, last, place, acc, shared.epilogue);
}

}  // namespace kernlet::kernels::matmul_warp_slabs
