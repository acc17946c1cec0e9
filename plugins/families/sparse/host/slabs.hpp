// The scratch and the launch of spmm_slabs.
#pragma once

#include "plugins/families/sparse/host/route.hpp"

namespace kernlet::plugin {

// The most rows of b that the kernel takes.
i64 most_slab_depth(const SparseKernel& kernel);

// The slabs into which the kernel cuts b's rows, without the addresses.
kernels::PackedBands slabs_of(const SparseKernel& kernel, const sparse::Product& p);

// The packed bands.
i64 slab_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel);

void launch_slabs(const PanelLaunch& launch);

}  // namespace kernlet::plugin
