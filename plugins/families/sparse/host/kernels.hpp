// What the host knows of each sparse kernel.
#pragma once

#include <variant>

#include "plugins/families/sparse/kernels/layout.hpp"
#include "plugins/families/sparse/operations.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

enum class SparseKind : u8 {
  kGeneral,    // On the CUDA cores, for any operands. Or no product at all.
  kRows,       // CSR, with a team of threads for each row.
  kRuns,       // CSR, with equal runs of entries for the blocks.
  kWarpRuns,   // The same for the warps, for one column of b at a time.
  kGather,     // mma on the rows that the entries name.
  kSlabs,      // The same from slabs of b in shared memory.
  kStream,     // mma on 2:4 integers, for a few columns of floats.
  kWarpTiles,  // mma on dense or 2:4 tiles.
  kTiles,      // The same with TMA and wgmma.
};

struct SparseKernel : KernelInfo {
  std::variant<kernels::BandTile, kernels::CsrTile, kernels::SpmmTile, kernels::SlabTile, kernels::StreamTile,
               kernels::SddmmTile, kernels::SoftmaxTile, kernels::AttentionTile, kernels::PanelTile>
      tile;
  SparseKind kind = SparseKind::kGeneral;
  int sparse_dtype = 0;         // The type of the sparse values, for spmm_vectors and spmm_stream.
  bool is_two_of_four = false;  // The kernel runs on the sparse tensor cores.
};

namespace describe {

KL_DESCRIBE(spmm_general, SparseKernel{kernel_of<Format, T>(op::Spmm::kName), kTile})
KL_DESCRIBE(sddmm_general, SparseKernel{kernel_of<Format, T>(op::Sddmm::kName), kTile})
KL_DESCRIBE(sparse_softmax, SparseKernel{kernel_of<Format, T>(op::SparseSoftmax::kName), kTile})
KL_DESCRIBE(sparse_attention, SparseKernel{kernel_of<Format, T>(op::SparseAttention::kName), kTile})
KL_DESCRIBE(arrange_lines, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(expand_bands, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(widen_values, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(pack_bands, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(join_runs, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(add_parts, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(sample_panel, SparseKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(sddmm_vectors, SparseKernel{kernel_of<Format, T>(op::Sddmm::kName), kTile, SparseKind::kGather})
KL_DESCRIBE(sddmm_entries, SparseKernel{kernel_of<Format, T>(op::Sddmm::kName), kTile, SparseKind::kRuns})
KL_DESCRIBE(spmm_merge, SparseKernel{kernel_of<Format, T>(op::Spmm::kName), kTile, SparseKind::kRuns})
KL_DESCRIBE(spmv_merge, SparseKernel{kernel_of<Format, T>(op::Spmm::kName), kTile, SparseKind::kWarpRuns})
KL_DESCRIBE(spmm_slabs, SparseKernel{kernel_of<Format, T>(op::Spmm::kName, sizeof(kernels::SlabShared<kTile>)), kTile,
                                     SparseKind::kSlabs})

constexpr SparseKernel of_any_size(SparseKernel kernel) {
  kernel.has_any_size = true;
  return kernel;
}
KL_DESCRIBE(spmm_rows, of_any_size({kernel_of<Format, T>(op::Spmm::kName), kTile, SparseKind::kRows}))
KL_DESCRIBE(spmm_stream,
            of_any_size({kernel_of<Format, T>(op::Spmm::kName), kTile, SparseKind::kStream, Format::kDtype, true}))

template <class A, class B, auto kTile>
constexpr SparseKernel spmm_vectors() {
  return {kernel_of<A, B>(op::Spmm::kName, kTile.warps * sizeof(kernels::GatherShared<A, B, kTile>)), kTile,
          SparseKind::kGather, A::kDtype};
}

template <class A, class B, auto kTile, SparseKind kKind>
constexpr SparseKernel tiled(const char* operation) {
  using Shared = std::conditional_t<kKind == SparseKind::kTiles, kernels::PanelShared<A, B, kTile>,
                                    kernels::WarpPanelShared<A, B, kTile>>;
  SparseKernel kernel{kernel_of<A, B>(operation, sizeof(Shared)), kTile, kKind};
  kernel.is_two_of_four = std::is_same_v<A, kernels::TwoOfFour>;
  return kernel;
}
KL_DESCRIBE(spmm_tiles, tiled<Format, T, kTile, SparseKind::kTiles>(op::Spmm::kName))
KL_DESCRIBE(sddmm_tiles, tiled<Format, T, kTile, SparseKind::kTiles>(op::Sddmm::kName))
KL_DESCRIBE(spmm_warp_tiles, tiled<Format, T, kTile, SparseKind::kWarpTiles>(op::Spmm::kName))
KL_DESCRIBE(sddmm_warp_tiles, tiled<Format, T, kTile, SparseKind::kWarpTiles>(op::Sddmm::kName))

}  // namespace describe
}  // namespace kernlet::plugin
