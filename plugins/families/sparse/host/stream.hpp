// The grid and the launch of spmm_stream.
#pragma once

#include "plugins/families/sparse/host/route.hpp"

namespace kernlet::plugin {

// The parts of K. One block's warps cover a part.
i64 stream_parts(const SparseKernel& kernel, const sparse::Product& p);

// The parts' sums, if there are several.
i64 stream_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel);

void launch_stream(const PanelLaunch& launch);

}  // namespace kernlet::plugin
