// The operation of the optimize family.
#pragma once

#include "core/base/operation.hpp"

namespace kernlet::op {

// One step for any number of parameters, whose values all have one type. Every operand is a vector.
struct Optimize {
  static constexpr const char* kName = "optimize";
  static constexpr TensorSlot kRate{0, "options.rate"};
  static constexpr TensorSlot kSkipped{1, "options.skipped", Access::kUpdate};
  // The tensors of the first kl_parameter. Those of the others follow.
  static constexpr TensorSlot kValues{2, "values", Access::kUpdate};
  static constexpr TensorSlot kGradient{3, "gradient"};
  static constexpr TensorSlot kFirst{4, "first", Access::kUpdate};
  static constexpr TensorSlot kFirstScales{5, "first_scales", Access::kUpdate};
  static constexpr TensorSlot kSecond{6, "second", Access::kUpdate};
  static constexpr TensorSlot kSecondScales{7, "second_scales", Access::kUpdate};
  static constexpr TensorSlot kStep{8, "step"};
  static constexpr int kTensorsInParameter = kStep.index + 1 - kValues.index;

  // Without its tensors. A plan's launch may change the numbers, so the choice of kernel must not depend on them.
  using Options = kl_optimize_options;

  static constexpr TensorSlot of_parameter(int parameter, TensorSlot slot) {
    slot.index += parameter * kTensorsInParameter;
    return slot;
  }
  static int parameters_in(const JobView& job) { return (job.operand_count() - kValues.index) / kTensorsInParameter; }
};

using OptimizeOperations = OperationList<Optimize>;

}  // namespace kernlet::op
