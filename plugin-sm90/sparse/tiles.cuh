// Hopper's tiled product, by TMA and wgmma: of an expanded panel, or of 2:4 on the sparse tensor cores.
//
// The kernel is warp-specialized and persistent. The last warpgroup is the producer: one thread each in up to three
// of its warps fills the pipeline with a, b and the 2:4 metadata. Each consumer warpgroup multiplies its rows of a,
// 64 at a time, by all of the tile's rows of b. The producer loads the next tile during the consumers' epilogue.
#pragma once

#include "plugin-sm90/pipeline.cuh"
#include "plugin-sm90/ptx/tma.cuh"
#include "plugin-sm90/ptx/wgmma_panels.cuh"
#include "plugins/families/sparse/kernels/panel.cuh"

namespace kernlet::kernels::spmm_tiles {

using Arguments = PanelArguments;

// `visit` gets the first row and column of each of the block's tiles. TMA is slow to fill rows past the end with zeros,
// so the last tile of the columns overlaps the one before.
template <PanelTile kTile, class Visit>
__device__ __forceinline__ void for_each_tile(const Arguments& a, const Visit& visit) {
#pragma unroll 1
  for (u32 index = ptx::cluster_id(); index < a.row_tiles * a.column_tiles; index += a.clusters) {
    const TileIndex tile(a, index);
    visit(static_cast<int>(multicasts_b(kTile) ? 2 * tile.row + ptx::cluster_ctarank() : tile.row) * kTile.a_rows,
          min(static_cast<int>(tile.column) * kTile.b_rows, round_up(max(a.b.count - kTile.b_rows, 0), 8)));
  }
}

// One producer thread runs this for each operand. `map` is a PanelMap.
template <class A, class B, PanelTile kTile>
__device__ __forceinline__ void produce(const Arguments& a, PanelShared<A, B, kTile>& shared, int map) {
  using Stage = PanelStage<A, B, kTile>;
  PipelineState<kTile.stages> state;
  for_each_tile<kTile>(a, [&](int row, int column) {
#pragma unroll 1
    for (int step = 0; step < round_up(a.k_tiles, kTile.k_tiles_per_group); ++step, state.advance()) {
      state.producer_acquire(shared.barriers[0]);
      Stage& stage = shared.stages[state.stage];
      u64& full = shared.barriers[0].full[state.stage];
      ptx::mbarrier_arrive_expect_tx(full, map == kMapOfA   ? kTile.a_rows * Stage::kRowBytes
                                           : map == kMapOfB ? sizeof(stage.b)
                                                            : Stage::kMetadataBytes);
      if (map == kMapOfA) {
        ptx::tma_load(stage.a(0), a.maps[kMapOfA], {0, row, step * Stage::kRowBytes}, full);
      } else if (map == kMapOfMetadata) {
        ptx::tma_load(stage.metadata(0), a.maps[kMapOfMetadata], {0, row / kMmaRows, step * Stage::kMetadataWords},
                      full);
      } else if constexpr (multicasts_b(kTile)) {
        const int half = static_cast<int>(ptx::cluster_ctarank()) * kTile.b_rows / 2;
        ptx::tma_load_multicast(stage.b + half * kKTileBytes, a.maps[kMapOfB], {0, column + half, step * kKTileBytes},
                                full);
      } else {
        ptx::tma_load(stage.b, a.maps[kMapOfB], {0, column, step * kKTileBytes}, full);
      }
    }
  });
}

template <class Arch, class A, class B, PanelTile kTile>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Arguments& a, PanelShared<A, B, kTile>& shared, int warp)
      : a_(a), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for_each_tile<kTile>(a_, [&](int row, int column) {
      Accumulators acc;
#pragma unroll
      for (auto& fragment : acc) ptx::zero_accumulators(fragment);
      with_signs<B>(a_.a.is_signed, a_.b.is_signed, [&]<bool kASign, bool kBSign> { mainloop<kASign, kBSign>(acc); });

      // Epilogue.
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        panel_epilogue<Arch, B, kTile.b_rows>(
            a_, shared_.staging[warp_], row + own_row(m_tile), column, [&](int i) { return acc[m_tile][i]; }, fault_);
      }
      if (__all_sync(ptx::kFullMask, is_metadata_valid_ ? 1 : 0) != 0) return;
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
        find_faulty_metadata(a_, row + own_row(m_tile), column, kTile.b_rows, fault_);
      is_metadata_valid_ = true;
    });
    report_if_any(a_.report, fault_);
  }

 private:
  using Stage = PanelStage<A, B, kTile>;
  using Acc = AccumulatorOf<B, B>;
  static constexpr int kMTiles = kTile.a_rows / kMmaRows / (kTile.warps - kProducerWarps);
  using Accumulators = Acc[kMTiles][kTile.b_rows / 2];
  using Metadata = u32[kMTiles][2];

  [[nodiscard]] __device__ __forceinline__ int group_row(int m_tile) const {
    return (warp_ / 4 * kMTiles + m_tile) * kWgmmaRows;
  }
  [[nodiscard]] __device__ __forceinline__ int own_row(int m_tile) const {
    return group_row(m_tile) + warp_ % 4 * kMmaRows;
  }

  // With multicast, a stage is empty only when the consumers of both blocks have released it.
  __device__ __forceinline__ void consumer_release(int stage) const {
    u64& empty = shared_.barriers[0].empty[stage];
    if constexpr (multicasts_b(kTile)) {
      if (ptx::lane_index() < 2) ptx::mbarrier_arrive_cluster(ptx::mapa(&empty, ptx::lane_index()));
    } else if (ptx::lane_index() == 0) {
      ptx::mbarrier_arrive(empty);
    }
  }

  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void issue_wgmmas(Accumulators& acc, Stage& stage, const Metadata& metadata) const {
    constexpr int kKSteps = Stage::kRowBytes / 32;  // A wgmma takes 32 bytes of a's rows. Descriptors advance by 16.
#pragma unroll
    for (int i = 0; i < kKSteps * kMTiles; ++i) {
      const int m_tile = i % kMTiles;
      const int k_step = i / kMTiles;
      const u8* rows = stage.a(group_row(m_tile));
      const u64 a_descriptor = ptx::advance_descriptor(
          Stage::kIsSparse ? ptx::wgmma_descriptor_64b(rows) : ptx::wgmma_descriptor_128b(rows), 2 * k_step);
      const u64 b_descriptor = ptx::advance_descriptor(ptx::wgmma_descriptor_128b(stage.b), 8 / kKSteps * k_step);
      if (k_step == 0) {
        ptx::wgmma_dense_or_sp<B, Stage::kIsSparse, 0, kASign, kBSign>(acc[m_tile], a_descriptor, b_descriptor,
                                                                       metadata[m_tile][0]);
      } else {
        ptx::wgmma_dense_or_sp<B, Stage::kIsSparse, 1, kASign, kBSign>(acc[m_tile], a_descriptor, b_descriptor,
                                                                       metadata[m_tile][1]);
      }
    }
  }

  // The dense mainloop. One wgmma group stays in flight, so a stage is released one step late.
  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void mainloop(Accumulators& acc)
    requires(!Stage::kIsSparse)
  {
    int last = 0;
#pragma unroll 1
    for (int step = 0; step < a_.k_tiles; ++step, state_.advance()) {
      state_.consumer_wait(shared_.barriers[0]);
      ptx::wgmma_fence();
      issue_wgmmas<kASign, kBSign>(acc, shared_.stages[state_.stage], {});
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>(acc);
      if (step > 0) consumer_release(last);
      last = state_.stage;
    }
    ptx::wgmma_wait_group<0>(acc);
    consumer_release(last);
  }

  // The sparse mainloop. The metadata is in registers, which must not change while a wgmma runs, so groups cannot
  // overlap. A small tile makes up for that with several k-tiles in each group. TMA fills those past the end with
  // zeros.
  template <bool kASign, bool kBSign>
  __device__ __forceinline__ void mainloop(Accumulators& acc)
    requires Stage::kIsSparse
  {
    static_assert(kTile.stages % kTile.k_tiles_per_group == 0, "a group's stages must not wrap around the pipeline");
#pragma unroll 1
    for (int step = 0; step < a_.k_tiles; step += kTile.k_tiles_per_group) {
      const int first = state_.stage;
      Metadata metadata[kTile.k_tiles_per_group];
#pragma unroll
      for (int i = 0; i < kTile.k_tiles_per_group; ++i) {
        state_.consumer_wait(shared_.barriers[0]);
        state_.advance(i + 1 == kTile.k_tiles_per_group);
        bool is_metadata_valid = true;
#pragma unroll
        for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
          const uint2 own = load_metadata<B>(shared_.stages[first + i].metadata(own_row(m_tile)), is_metadata_valid);
          metadata[i][m_tile][0] = own.x;
          metadata[i][m_tile][1] = own.y;
        }
        is_metadata_valid_ &= is_metadata_valid || (i > 0 && step + i >= a_.k_tiles);
      }
      ptx::fence_operand(metadata);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kTile.k_tiles_per_group; ++i)
        issue_wgmmas<kASign, kBSign>(acc, shared_.stages[first + i], metadata[i]);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<0>(acc);
#pragma unroll
      for (int i = 0; i < kTile.k_tiles_per_group; ++i) consumer_release(first + i);
    }
  }

  const Arguments& a_;
  PanelShared<A, B, kTile>& shared_;
  int warp_;
  PipelineState<kTile.stages> state_;
  sparse::Fault fault_;
  bool is_metadata_valid_ = true;  // For the current tile.
};

template <class Arch, class A, class B, PanelTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Shared = PanelShared<A, B, kTile>;
  constexpr int kConsumerWarps = kTile.warps - kProducerWarps;
  constexpr int kMaps = kIsSame<A, TwoOfFour> ? kPanelMaps : kMapOfMetadata;
  // With multicast the block has three warpgroups, which share an SM's 65536 registers: (2 * 232 + 40) * 128.
  constexpr int kConsumerRegisters = 232;
  constexpr int kProducerRegisters = 40;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes, "the tile does not fit the shared memory");
  extern __shared__ __align__(1024) u8 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = ptx::warp_index();
  const bool is_producer = warp >= kConsumerWarps && warp < kConsumerWarps + kMaps && ptx::lane_index() == 0;

  // Prefetch the tensor maps, and initialize the mbarriers. Both blocks of a cluster must have done so before either
  // multicasts.
  if (is_producer) ptx::prefetch_tensormap(a.maps[warp - kConsumerWarps]);
  init_pipelines(shared.barriers, threadIdx.x, kMaps, kConsumerWarps * (multicasts_b(kTile) ? 2 : 1));
  __syncthreads();
  if constexpr (multicasts_b(kTile)) ptx::cluster_sync_relaxed();

  // PDL: only what follows reads the previous kernel's output.
  ptx::griddep_wait<Arch>();

  if (warp < kConsumerWarps) {
    if constexpr (multicasts_b(kTile)) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Arch, A, B, kTile>(a, shared, warp).run();
    // No block may exit while the other can still arrive at its mbarriers.
    if constexpr (multicasts_b(kTile)) ptx::cluster_sync_relaxed();
  } else {
    if constexpr (multicasts_b(kTile)) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (is_producer) produce(a, shared, warp - kConsumerWarps);
  }
}

}  // namespace kernlet::kernels::spmm_tiles

// For SDDMM the same kernel computes the dense product, which sample_panel then samples.
namespace kernlet::kernels {
namespace sddmm_tiles = spmm_tiles;
}  // namespace kernlet::kernels
