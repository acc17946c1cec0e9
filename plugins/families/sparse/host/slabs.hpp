// The scratch and the launch of spmm_slabs.
#pragma once

#include "plugins/families/sparse/host/route.hpp"

namespace kernlet::plugin {

// The slabs into which the kernel cuts b's rows, without the addresses.
kernels::PackedBands slabs_of(const SparseKernel& kernel, const sparse::Product& p);

// It begins with the marks of the bands that are left to spmm_general.
i64 slab_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel);

void launch_slabs(const PanelLaunch& launch);

}  // namespace kernlet::plugin
