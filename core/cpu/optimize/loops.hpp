// The inner loop of an optimizer's step.
#pragma once

#include "core/cpu/kernels.hpp"
#include "core/formats/optimize/rules.hpp"

namespace kernlet::cpu {

// For the block from value `first` on, of the parameter whose tensors start at `operand`. Gives the number skipped.
using StepBlock = i64 (*)(const Job& job, int operand, optimize::Rule rule, const optimize::Update& update, i64 first);

}  // namespace kernlet::cpu
