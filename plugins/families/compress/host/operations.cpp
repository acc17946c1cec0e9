#include "plugins/families/compress/host/operations.hpp"

namespace kernlet::plugin {

Operations compress_operations() {
  static constexpr const Operation* kOperations[] = {&kSummarize, &kFindBound, &kCompress, &kFinishStream,
                                                     &kDecompress};
  return kOperations;
}

}  // namespace kernlet::plugin
