#include "plugins/families/sparse/host/operations.hpp"

namespace kernlet::plugin {

Operations sparse_operations() {
  static constexpr const Operation* kOperations[] = {&kSpmm, &kSddmm, &kSparseSoftmax, &kSparseAttention};
  return kOperations;
}

}  // namespace kernlet::plugin
