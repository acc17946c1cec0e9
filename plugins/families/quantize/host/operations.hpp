// The operations of the quantize family.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

extern const Operation kQuantize;
extern const Operation kSetTable;
extern const Operation kFindLargest;
extern const Operation kSumScales;
extern const Operation kNestScales;
extern const Operation kDequantize;
extern const Operation kGatherPlain;
extern const Operation kFindOutliers;
extern const Operation kQuantizeInputs;

}  // namespace kernlet::plugin
