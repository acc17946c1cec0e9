// The operations of the compress family.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

extern const Operation kSummarize;
extern const Operation kFindBound;
extern const Operation kCompress;
extern const Operation kFinishStream;
extern const Operation kDecompress;

}  // namespace kernlet::plugin
