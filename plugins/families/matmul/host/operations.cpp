#include "plugins/families/matmul/host/operations.hpp"

namespace kernlet::plugin {

Operations matmul_operations() {
  static constexpr const Operation* kOperations[] = {&kMatmul, &kAddOutliers};
  return kOperations;
}

}  // namespace kernlet::plugin
