// The inner loop of an optimizer's step.
#pragma once

#include "core/cpu/kernels.hpp"
#include "core/formats/optimize/rules.hpp"
#include "plugins/families/optimize/operations.hpp"

namespace kernlet::cpu {

// Updates the block from value `first` on, of the job's parameter of that number. Returns how many values it
// skipped.
using StepBlock = i64 (*)(const Job& job, int parameter, optimize::Rule rule, const optimize::Update& update,
                          i64 first);

}  // namespace kernlet::cpu
