#include "plugins/families/quantize/host/operations.hpp"

namespace kernlet::plugin {

Operations quantize_operations() {
  static constexpr const Operation* kOperations[] = {&kQuantize,    &kSetTable,     &kFindLargest,
                                                     &kSumScales,   &kNestScales,   &kDequantize,
                                                     &kGatherPlain, &kFindOutliers, &kQuantizeInputs};
  return kOperations;
}

}  // namespace kernlet::plugin
