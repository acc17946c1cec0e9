// The operations of the matmul family.
#pragma once

#include "core/base/operation.hpp"

namespace kernlet::op {

// y = x times w transposed, plus the bias. A plain x or w has KL_FORMAT_DENSE. With expert rows, w and the bias hold
// the experts one after another, and the counts are for the whole of the kTokens axis.
struct Matmul {
  static constexpr const char* kName = "matmul";
  static constexpr QuantizedSlot kX{0, "x"};
  static constexpr QuantizedSlot kW{1, "w"};
  static constexpr TensorSlot kY{2, "y", Access::kWrite};
  static constexpr TensorSlot kBias{3, "options.bias"};
  static constexpr TensorSlot kExpertRows{4, "options.expert_rows"};
  enum Axis : uint8_t { kRows, kTokens };

  struct Options {
    bool transposes = false;
    bool accumulates = false;
    bool rounds_x = false;      // On the CPU: x is quantized to Q8_0 first.
    uint32_t most_scratch = 0;  // If not 0, the bytes to stay within, as far as the backend can.
  };
};

// LLM.int8: adds the product of the outlier columns to y. It directly follows the matmul of the other columns.
struct AddOutliers : Matmul {
  static constexpr const char* kName = "add_outliers";
  static constexpr TensorSlot kOutliers{5, "the outliers"};  // As FindOutliers writes them.
};

using MatmulOperations = OperationList<Matmul, AddOutliers>;

}  // namespace kernlet::op
