// The families of the core and the base plugins.
#pragma once

#include <tuple>

#include "plugins/families/compress/operations.hpp"
#include "plugins/families/matmul/operations.hpp"
#include "plugins/families/optimize/operations.hpp"
#include "plugins/families/quantize/operations.hpp"
#include "plugins/families/sparse/operations.hpp"

namespace kernlet::op {

using Families =
    std::tuple<QuantizeOperations, MatmulOperations, CompressOperations, SparseOperations, OptimizeOperations>;

}  // namespace kernlet::op
