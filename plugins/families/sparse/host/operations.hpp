// The operations of the sparse family.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

extern const Operation kSpmm;
extern const Operation kSddmm;
extern const Operation kSparseSoftmax;
extern const Operation kSparseAttention;

}  // namespace kernlet::plugin
