#include "plugins/families/optimize/check/cases.hpp"

namespace kernlet::check {

const Family kOptimizeCases{.name = "optimize", .in_every_pass = optimize_cases};

}  // namespace kernlet::check
