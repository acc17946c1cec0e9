// What the host knows of each sparse kernel.
#pragma once

#include "plugins/families/sparse/kernels/layout.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

enum class SparseKind : u8 {
  kGeneral,    // On the CUDA cores, or no product at all.
  kGather,     // mma on the rows that the entries name.
  kWarpTiles,  // mma on dense or 2:4 tiles.
  kTiles,      // The same with TMA and wgmma.
};

struct SparseKernel : KernelInfo {
  kernels::SparseTile tile;
  SparseKind kind = SparseKind::kGeneral;
  int sparse_dtype = 0;         // For an SpMM that gathers.
  bool is_two_of_four = false;  // It runs on the sparse tensor cores.
};

namespace describe {

KL_DESCRIBE(spmm_general, SparseKernel{kernel_of<Format, T>("spmm"), kTile})
KL_DESCRIBE(sddmm_general, SparseKernel{kernel_of<Format, T>("sddmm"), kTile})
KL_DESCRIBE(sparse_softmax, SparseKernel{kernel_of<Format, T>("sparse_softmax"), kTile})
KL_DESCRIBE(sparse_attention, SparseKernel{kernel_of<Format, T>("sparse_attention"), kTile})
KL_DESCRIBE(arrange_lines, SparseKernel{kernel_of<Format, T>("prepare_sparse"), kTile})
KL_DESCRIBE(expand_bands, SparseKernel{kernel_of<Format, T>("prepare_sparse"), kTile})
KL_DESCRIBE(sample_panel, SparseKernel{kernel_of<Format, T>("prepare_sparse"), kTile})
KL_DESCRIBE(sddmm_vectors, SparseKernel{kernel_of<Format, T>("sddmm"), kTile, SparseKind::kGather})

template <class A, class B, auto kTile>
constexpr SparseKernel spmm_vectors() {
  return {kernel_of<A, B>("spmm", kTile.warps * sizeof(kernels::GatherShared<A, B, kTile>)), kTile, SparseKind::kGather,
          A::kDtype};
}

template <class A, class B, auto kTile, SparseKind kKind>
constexpr SparseKernel tiled(const char* operation) {
  using Shared = std::conditional_t<kKind == SparseKind::kTiles, kernels::PanelShared<A, B, kTile>,
                                    kernels::WarpPanelShared<A, B, kTile>>;
  SparseKernel kernel{kernel_of<A, B>(operation, sizeof(Shared)), kTile, kKind};
  kernel.is_two_of_four = std::is_same_v<A, kernels::TwoOfFour>;
  return kernel;
}
KL_DESCRIBE(spmm_tiles, tiled<Format, T, kTile, SparseKind::kTiles>("spmm"))
KL_DESCRIBE(sddmm_tiles, tiled<Format, T, kTile, SparseKind::kTiles>("sddmm"))
KL_DESCRIBE(spmm_warp_tiles, tiled<Format, T, kTile, SparseKind::kWarpTiles>("spmm"))
KL_DESCRIBE(sddmm_warp_tiles, tiled<Format, T, kTile, SparseKind::kWarpTiles>("sddmm"))

}  // namespace describe
}  // namespace kernlet::plugin
