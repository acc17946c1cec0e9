#include "plugins/families/optimize/host/operations.hpp"

namespace kernlet::plugin {

Operations optimize_operations() {
  static constexpr const Operation* kOperations[] = {&kOptimize};
  return kOperations;
}

}  // namespace kernlet::plugin
