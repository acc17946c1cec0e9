// What the host knows of each kernel.
#pragma once

#include "plugins/addons/msm/kernels/vocabulary.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

struct MsmKernel : KernelInfo {
  static constexpr int kEveryGroup = -1;
  int group;
};

namespace describe {

template <class G>
constexpr MsmKernel msm_kernel(const char* operation = kHelper) {
  if constexpr (std::is_same_v<G, recipe::each>) {
    return {{.operation = operation}, MsmKernel::kEveryGroup};
  } else {
    return {{.operation = operation}, G::kId};
  }
}

KL_DESCRIBE(accumulate, msm_kernel<Format>("sum"))
KL_DESCRIBE(pair_up, msm_kernel<Format>("sum"))
KL_DESCRIBE(convert, msm_kernel<Format>("convert"))
KL_DESCRIBE(generate, msm_kernel<Format>("generate"))
KL_DESCRIBE(digits, msm_kernel<Format>())
KL_DESCRIBE(count_bins, msm_kernel<Format>())
KL_DESCRIBE(scatter_bins, msm_kernel<Format>())
KL_DESCRIBE(sum_tiles, msm_kernel<Format>())
KL_DESCRIBE(scan_tiles, msm_kernel<Format>())
KL_DESCRIBE(merge, msm_kernel<Format>())
KL_DESCRIBE(fold, msm_kernel<Format>())
KL_DESCRIBE(finish, msm_kernel<Format>())

}  // namespace describe
}  // namespace kernlet::plugin
