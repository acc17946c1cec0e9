// SpMM on vectors that gathers from shared memory, for large products of middling sparsity.
//
// The kernel is warp-specialized and persistent. A block takes a tile of bands and 128 bytes of b's columns. The
// producer warp loads those columns of all of b's rows by TMA, a slab of rows at a time, and multicasts them to both
// blocks of the cluster. A consumer warp reads the rows that its bands' entries name straight from the slab, with
// ldmatrix. pack_bands has prepared the entries.
#pragma once

#include "plugin-sm90/pipeline.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugin-sm90/ptx/wgmma.cuh"
#include "plugins/families/sparse/kernels/band_product.cuh"

namespace kernlet::kernels::spmm_slabs {

using Arguments = SlabArguments;

// `visit` gets the first band of each of the block's tiles, and its first byte in b's rows.
template <SlabTile kTile, class Visit>
__device__ __forceinline__ void for_each_tile(const Arguments& a, const Visit& visit) {
#pragma unroll 1
  for (u32 index = ptx::cluster_id(); index < a.band_tiles * a.column_tiles; index += a.clusters) {
    visit(static_cast<int>(2 * (index % a.band_tiles) + ptx::cluster_ctarank()) * kTile.bands(),
          static_cast<int>(index / a.band_tiles) * kKTileBytes);
  }
}

// The two blocks' producers take turns with the boxes of a slab.
template <SlabTile kTile>
__device__ __forceinline__ void produce(const Arguments& a, SlabShared<kTile>& shared) {
  constexpr int kBoxRows = PackedBands::kBoxRows;
  const auto depth = static_cast<int>(a.product.pattern.columns.count);
  PipelineState<kTile.stages> state;
  for_each_tile<kTile>(a, [&](int, int byte) {
#pragma unroll 1
    for (int first = 0; first < depth; first += a.packed.slab_rows, state.advance()) {
      const int rows = round_up(min(a.packed.slab_rows, depth - first), kBoxRows);
      u64& full = shared.barriers[0].full[state.stage];
      state.producer_acquire(shared.barriers[0]);
      ptx::mbarrier_arrive_expect_tx(full, rows * kKTileBytes);
#pragma unroll 1
      for (int row = static_cast<int>(ptx::cluster_ctarank()) * kBoxRows; row < rows; row += 2 * kBoxRows)
        ptx::tma_load_multicast(shared.stages[state.stage][row], a.b_map, {0, first + row, byte}, full);
    }
  });
}

// One band's steps, of which the next is always in flight.
template <class B>
class Steps {
 public:
  using Fragment = Choice<sparse::is_integer(B::kDtype), uint2, uint4>;
  struct Step {
    Fragment values;
    u32 first_chunk;
  };

  __device__ __forceinline__ void start(const Arguments& a, int band) {
    const sparse::Pattern& pattern = a.product.pattern;
    const bool exists = band < pattern.bands();
    sparse::Fault unused;  // pack_bands has marked such a band, and given it no steps.
    counts_ = exists ? a.packed.counts[band * PackedBands::kMostSlabs + ptx::lane_index()] : 0;
    const i64 first = exists ? a.packed.first_step(band, pattern.vectors_of(band, unused).begin) : 0;
    offset_ = static_cast<u32>(first) * kStepBytes;
    static_cast<void>(next(a));
  }

  [[nodiscard]] __device__ __forceinline__ int count(int slab) const { return __shfl_sync(ptx::kFullMask, counts_, slab); }

  // The scratch has room for one step past the last.
  __device__ __forceinline__ Step next(const Arguments& a) {
    const Step step = ahead_;
    const u8* from = a.packed.steps + offset_;
    ahead_.values = __ldcg(reinterpret_cast<const Fragment*>(from) + ptx::lane_index());
    ahead_.first_chunk = __ldcg(reinterpret_cast<const u16*>(from + kWarpSize * sizeof(Fragment)) + ptx::lane_index());
    offset_ += kStepBytes;
    return step;
  }

 private:
  static constexpr int kStepBytes = PackedBands::step_bytes(B::kDtype);

  Step ahead_{};
  u32 offset_;
  int counts_;  // Lane i has those of slab i.
};

template <class Arch, class B, SlabTile kTile>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Arguments& a, SlabShared<kTile>& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    sparse::Fault fault;
    for_each_tile<kTile>(a_, [&](int first_band, int byte) {
      const int band = first_band + warp_ * kBands;
      Steps<B> steps[kBands];
#pragma unroll
      for (int i = 0; i < kBands; ++i) steps[i].start(a_, band + i);
      const Accumulators zeros(a_.product.a.dtype, a_.product.b.dtype);
      static_assert(kBands == 2, "the accumulators are listed");
      Accumulators acc[kBands] = {zeros, zeros};
      mainloop(steps, acc);

      // Epilogue. The accumulators shift down, so that the rolled loop indexes no register array.
#pragma unroll 1
      for (int own = band; own < min(band + kBands, static_cast<int>(a_.product.pattern.bands())); ++own) {
        write(acc[0], own, byte * 8 / Tile::kBits, fault);
        acc[0] = acc[1];
      }
    });
    report_if_any(a_.report, fault);
  }

 private:
  static constexpr int kBands = kTile.bands_per_warp;
  using Tile = BandProduct<Arch, B, B, kKTileBytes / kChunkBytes>;
  using Accumulators = typename Tile::Accumulators;

  __device__ __forceinline__ void mainloop(Steps<B> (&steps)[kBands], Accumulators (&acc)[kBands]) {
#pragma unroll 1
    for (int slab = 0; slab < a_.packed.slabs; ++slab, state_.advance()) {
      const u32 stage = ptx::cvta_to_shared(shared_.stages[state_.stage]);
      int left[kBands];
#pragma unroll
      for (int i = 0; i < kBands; ++i) left[i] = steps[i].count(slab);
      state_.consumer_wait(shared_.barriers[0]);
#pragma unroll 1
      while (left[0] > 0 || left[1] > 0) {
#pragma unroll
        for (int i = 0; i < kBands; ++i) {
          if (left[i]-- <= 0) continue;
          const auto step = steps[i].next(a_);
          const u32 row = stage + step.first_chunk * kChunkBytes;
          const auto load = [&](int chunk) { return ptx::ldmatrix_x4_trans(row ^ chunk * kChunkBytes); };
          if constexpr (sparse::is_integer(B::kDtype)) {
            Tile::mma_integers(acc[i], load, {step.values});
          } else {
            Tile::mma_floats(acc[i], load, step.values);
          }
        }
      }
      __syncwarp();
      if (ptx::lane_index() < 2)
        ptx::mbarrier_arrive_cluster(ptx::mapa(&shared_.barriers[0].empty[state_.stage], ptx::lane_index()));
    }
  }

  __device__ __forceinline__ void write(const Accumulators& acc, int band, int column, sparse::Fault& fault) const {
    const sparse::Product& p = a_.product;
    const Window window{0, i64{band} << p.pattern.vector_shift, column, p.pattern.rows_in(band),
                        static_cast<int>(lesser<i64>(16 * Tile::kTiles, p.length - column))};
    with_output_type<typename Accumulators::Acc>(p.c.to.dtype, [&]<class T>(T) {
      if (p.c.has_aligned_rows() && window.columns == 16 * Tile::kTiles) {
        Tile::template write_rows<T>(acc, p.c, window, fault);
      } else {
        Tile::template write_pairs<T>(acc, p.c, window);
      }
    });
  }

  const Arguments& a_;
  SlabShared<kTile>& shared_;
  int warp_;
  PipelineState<kTile.stages> state_;
};

template <class Arch, class A, class B, SlabTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kConsumerWarps = kTile.warps - kProducerWarps;
  // The five warpgroups start with 96 registers for each lane, and share them anew.
  constexpr int kConsumerRegisters = 112;
  constexpr int kProducerRegisters = 32;
  constexpr int kZeroChunks = PackedBands::kBanks * kKTileBytes / kChunkBytes;
  static_assert(sizeof(SlabShared<kTile>) <= Arch::kSharedBytes, "the slabs do not fit the shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<SlabShared<kTile>*>(shared_bytes);
  const int warp = ptx::warp_index();
  const bool is_producer = threadIdx.x == kConsumerWarps * kWarpSize;

  // Both blocks of the cluster must have initialized their mbarriers before either multicasts.
  if (is_producer) ptx::prefetch_tensormap(a.b_map);
  if (threadIdx.x < kTile.stages * kZeroChunks)
    reinterpret_cast<uint4*>(shared.stages[threadIdx.x / kZeroChunks][kTile.rows])[threadIdx.x % kZeroChunks] = {};
  init_pipelines(shared.barriers, threadIdx.x, 1, 2 * kConsumerWarps);
  __syncthreads();
  ptx::cluster_sync_relaxed();

  // PDL: pack_bands has waited for whatever writes b, so only the consumers wait.
  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    ptx::griddep_wait<Arch>();
    Consumer<Arch, B, kTile>(a, shared, warp).run();
    ptx::cluster_sync_relaxed();  // No block may exit while the other can still arrive at its mbarriers.
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (is_producer) produce(a, shared);
  }
}

}  // namespace kernlet::kernels::spmm_slabs
