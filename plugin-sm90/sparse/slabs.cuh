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

// The first band of one of the block's tiles, and the tile's first byte in b's rows.
template <SlabTile kTile>
__device__ __forceinline__ int first_band_of(const Arguments& a, u32 tile) {
  return static_cast<int>(2 * (tile % a.band_tiles) + ptx::cluster_ctarank()) * kTile.bands();
}
__device__ __forceinline__ int first_byte_of(const Arguments& a, u32 tile) {
  return static_cast<int>(tile / a.band_tiles) * kKTileBytes;
}

// A position in a pipeline whose depth the launch decides.
template <SlabTile kTile>
struct SlabState : PipelineState<kTile.most_stages> {
  __device__ __forceinline__ void advance(const Arguments& a) {
    if (this->stage + 1 == a.packed.stages) this->stage = kTile.most_stages - 1;
    PipelineState<kTile.most_stages>::advance();
  }
  [[nodiscard]] __device__ __forceinline__ int first_row(const Arguments& a) const {
    return this->stage * (a.packed.slab_rows + PackedBands::kBanks);
  }
};

// The two blocks' producers take turns with the boxes of a slab.
template <SlabTile kTile>
__device__ __forceinline__ void produce(const Arguments& a, SlabShared<kTile>& shared) {
  constexpr int kBoxRows = PackedBands::kBoxRows;
  const auto depth = static_cast<int>(a.product.pattern.columns.count);
  SlabState<kTile> state;
#pragma unroll 1
  for (u32 tile = ptx::cluster_id(); tile < a.band_tiles * a.column_tiles; tile += a.clusters) {
    const int byte = first_byte_of(a, tile);
#pragma unroll 1
    for (int first = 0; first < depth; first += a.packed.slab_rows, state.advance(a)) {
      const int rows = round_up(min(a.packed.slab_rows, depth - first), kBoxRows);
      u64& full = shared.barriers[0].full[state.stage];
      state.producer_acquire(shared.barriers[0]);
      ptx::mbarrier_arrive_expect_tx(full, rows * kKTileBytes);
#pragma unroll 1
      for (int row = static_cast<int>(ptx::cluster_ctarank()) * kBoxRows; row < rows; row += 2 * kBoxRows)
        ptx::tma_load_multicast(shared.rows[state.first_row(a) + row], a.b_map, {0, first + row, byte}, full);
    }
  }
}

// One band's steps, of which the next is always in flight.
template <class B>
class Steps {
 public:
  using Fragment = Choice<sparse::is_integer(B::kDtype), uint2, uint4>;
  struct Step {
    Fragment values;
    u32 chunks;  // The first chunk of the row whose address the lane gives to ldmatrix. Floats have two, 16 entries
                 // apart.
  };

  // What `start` needs. A band past the last has no steps.
  __device__ __forceinline__ void look_up(const Arguments& a, int band) {
    const bool exists = band < a.product.pattern.bands();
    counts_ = exists ? a.packed.counts[band * PackedBands::kMostSlabs + ptx::lane_index()] : 0;
    step_ = exists ? a.packed.first_steps[band] : PackedBands::kDone;
  }

  // Returns whether the band's outputs are to be written.
  __device__ __forceinline__ bool start(const Arguments& a) {
    const bool is_wanted = step_ != PackedBands::kDone;
    if (is_wanted) static_cast<void>(next(a));
    return is_wanted;
  }

  [[nodiscard]] __device__ __forceinline__ int count(int slab) const {
    return __shfl_sync(ptx::kFullMask, counts_, slab);
  }

  // The scratch has room for one step past the last.
  __device__ __forceinline__ Step next(const Arguments& a) {
    const Step step = ahead_;
    const u8* from = a.packed.steps + u64{step_++} * kStepBytes;
    ahead_.values = __ldcg(reinterpret_cast<const Fragment*>(from) + ptx::lane_index());
    const auto* pairs = reinterpret_cast<const u32*>(from + kWarpSize * sizeof(Fragment));
    const int lane = ptx::lane_index();
    ahead_.chunks = sparse::is_integer(B::kDtype)
                        ? __ldcg(reinterpret_cast<const u16*>(pairs) + PackedBands::place_of(lane))
                        : __ldcg(pairs + lane / 16 * 8 + lane % 8);
    return step;
  }

 private:
  static constexpr int kStepBytes = PackedBands::step_bytes(B::kDtype);

  Step ahead_{};
  u32 step_;
  int counts_;  // Lane i has those of slab i.
};

template <class Arch, class B, SlabTile kTile>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Arguments& a, SlabShared<kTile>& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    sparse::Fault fault;
    const auto band_in = [&](u32 tile) { return first_band_of<kTile>(a_, tile) + warp_ * kBands; };
    Steps<B> steps[kBands];
    const auto prepare = [&](u32 tile) {
#pragma unroll
      for (int i = 0; i < kBands; ++i) steps[i].look_up(a_, band_in(tile) + i);
      u32 wanted = 0;
#pragma unroll
      for (int i = 0; i < kBands; ++i) wanted |= steps[i].start(a_) ? 1 << i : 0;
      return wanted;
    };
    u32 wanted_next = prepare(ptx::cluster_id());  // A bit for each band.
#pragma unroll 1
    for (u32 tile = ptx::cluster_id(); tile < a_.band_tiles * a_.column_tiles; tile += a_.clusters) {
      const Accumulators zeros(a_.product.a.dtype, a_.product.b.dtype);
      static_assert(kBands == 2, "the accumulators are listed");
      Accumulators acc[kBands] = {zeros, zeros};
      with_signs<B>(sparse::is_signed(a_.product.b.dtype), sparse::is_signed(a_.product.a.dtype),
                    [&]<bool kDenseSign, bool kVectorSign> { mainloop<kDenseSign, kVectorSign>(steps, acc); });
      u32 wanted = wanted_next;
      wanted_next = prepare(tile + a_.clusters);  // These loads would have to wait behind the stores.

      // Epilogue. The accumulators shift down, so that the rolled loop indexes no register array.
#pragma unroll 1
      for (int band = band_in(tile); wanted != 0; ++band, wanted >>= 1) {
        if (wanted % 2 != 0) write(acc[0], band, first_byte_of(a_, tile) * 8 / Tile::kBits, fault);
        acc[0] = acc[1];
      }
    }
    report_if_any(a_.report, fault);
  }

 private:
  static constexpr int kBands = kTile.bands_per_warp;
  using Tile = BandProduct<Arch, B, B, kKTileBytes / kChunkBytes>;
  using Accumulators = typename Tile::Accumulators;

  template <bool kDenseSign, bool kVectorSign>
  static __device__ __forceinline__ void multiply(Accumulators& acc, const typename Steps<B>::Step& step, u32 stage) {
    typename Accumulators::DenseTiles tiles;
    if constexpr (sparse::is_integer(B::kDtype)) {
      const u32 row = stage + step.chunks * kChunkBytes;
      Tile::load_integers(tiles, [&](int chunk) { return ptx::ldmatrix_x4_trans(row ^ chunk * kChunkBytes); });
      acc.template mma_with<kDenseSign, kVectorSign>(tiles, {step.values});
    } else {
      // One ldmatrix gives a whole fragment: two chunks of 16 entries.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 row = stage + ((step.chunks >> 16 * half & 0xFFFF) ^ ptx::lane_index() / 8 % 2) * kChunkBytes;
#pragma unroll
        for (int tile = 0; tile < Tile::kTiles; ++tile)
          tiles[tile][0] = ptx::ldmatrix_x4_trans(row ^ 2 * tile * kChunkBytes);
        acc.mma(tiles, {half == 0 ? uint2{step.values.x, step.values.y} : uint2{step.values.z, step.values.w}});
      }
    }
  }

  template <bool kDenseSign, bool kVectorSign>
  __device__ __forceinline__ void mainloop(Steps<B> (&steps)[kBands], Accumulators (&acc)[kBands]) {
#pragma unroll 1
    for (int slab = 0; slab < a_.packed.slabs; ++slab, state_.advance(a_)) {
      const u32 stage = ptx::cvta_to_shared(shared_.rows[state_.first_row(a_)]);
      int left[kBands];
#pragma unroll
      for (int i = 0; i < kBands; ++i) left[i] = steps[i].count(slab);
      state_.consumer_wait(shared_.barriers[0]);
#pragma unroll
      for (int i = 0; i < kBands; ++i) {
#pragma unroll 1
        for (; left[i] > 0; --left[i]) {
          multiply<kDenseSign, kVectorSign>(acc[i], steps[i].next(a_), stage);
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
  SlabState<kTile> state_;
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
  if (const int stage = static_cast<int>(threadIdx.x) / kZeroChunks; stage < a.packed.stages) {
    const int row = (stage + 1) * (a.packed.slab_rows + PackedBands::kBanks) - PackedBands::kBanks;
    reinterpret_cast<uint4*>(shared.rows[row])[threadIdx.x % kZeroChunks] = {};
  }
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
