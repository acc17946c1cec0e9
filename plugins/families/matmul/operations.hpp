// The operations of the matmul family.
#pragma once

#include "core/base/operation.hpp"
#include "core/formats/gate.hpp"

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
  static constexpr int64_t kMostScratch = 63'000'000;  // With its padding it stays within the 64 MB of the docs.

  struct Options {
    bool transposes = false;
    bool accumulates = false;
    bool rounds_x = false;               // On the CPU: x is quantized to Q8_0 first.
    bool narrows_x = false;              // An f32 x may be rounded to 16 bits.
    bool allows_fp8_x = false;           // x may be rounded to E4M3, with a scale for each token.
    bool counts_may_fall_short = false;  // The tokens after the last expert's then keep what they have in y.
    bool follows_sibling = false;        // The call's last launch was a product too, so the weights are ready.
    uint32_t most_scratch = 0;           // If not 0, fewer bytes to stay within, as far as the backend can.
  };
};

// LLM.int8: adds the product of the outlier columns to y. It directly follows the matmul of the other columns.
struct AddOutliers : Matmul {
  static constexpr const char* kName = "add_outliers";
  static constexpr TensorSlot kOutliers{5, "the outliers"};  // As FindOutliers writes them.
};

// y = the gated activation of two matrices of y's shape. Without `up`, the columns of `gate` are both in turns.
struct ApplyGate {
  static constexpr const char* kName = "apply_gate";
  static constexpr TensorSlot kGate{0, "the gate's products"};
  static constexpr TensorSlot kUp{1, "the up products"};
  static constexpr TensorSlot kY{2, "y", Access::kWrite};
  using Options = Gate;
};

// Sorts a router's choices by expert, and keeps their order within each. The places and the counts are i32. See
// core/formats/selection.hpp for the places of those that name no expert.
struct SortChoices {
  static constexpr const char* kName = "sort_choices";
  static constexpr TensorSlot kIndices{0, "indices"};
  static constexpr TensorSlot kPlaces{1, "the places of the choices", Access::kWrite};
  static constexpr TensorSlot kCounts{2, "the experts' counts", Access::kWrite};
  enum Axis : uint8_t { kChoices };  // It is never cut. A fault's index counts along its whole.
};

// Copies each row of x to the places of its choices, of which every row has equally many.
struct SpreadRows {
  static constexpr const char* kName = "spread_rows";
  static constexpr TensorSlot kFrom{0, "x"};
  static constexpr TensorSlot kTo{1, "the sorted rows", Access::kWrite};
  static constexpr TensorSlot kPlaces{2, "the places of the choices"};
};

// Each row of y is the sum of the sorted rows at the places of its choices, in their order, each times its routing
// weight if there are any. A choice that is out of range makes it NaN.
struct CombineRows {
  static constexpr const char* kName = "combine_rows";
  static constexpr TensorSlot kFrom{0, "the sorted rows"};
  static constexpr TensorSlot kTo{1, "y", Access::kWrite};
  static constexpr TensorSlot kPlaces = SpreadRows::kPlaces;
  static constexpr TensorSlot kRouting{3, "routing"};
};

// In one launch: up to three products of one x, or two with a gate, or products by expert index. Only a GPU has it, and
// only where that is faster than the operations above. The core then has no need of those.
struct FusedMatmul {
  static constexpr const char* kName = "fused_matmul";
  static constexpr int kMostMatrices = 3;
  static constexpr TensorSlot kX{0, "x"};
  // Optional. Each row of y has equally many choices and is their sum, and each row of x has equally many too.
  static constexpr TensorSlot kIndices{1, "indices"};
  static constexpr TensorSlot kRouting{2, "routing"};
  // A w holds the experts one after another, and a bias has a row for each.
  static constexpr QuantizedSlot w(int matrix) { return {3 + 3 * matrix, "w"}; }
  static constexpr TensorSlot bias(int matrix) { return {4 + 3 * matrix, "the bias"}; }
  static constexpr TensorSlot y(int matrix) { return {5 + 3 * matrix, "y", Access::kWrite}; }
  enum Axis : uint8_t { kChoices };  // As in SortChoices.

  struct Options {
    int matrices = 1;
    int64_t experts = 1;
    // With a gate there is one y. A single matrix then has gate and up rows in turns.
    bool has_gate = false;
    Gate gate = {};
    int64_t first_up_row = 0;      // In each expert of the second matrix.
    bool follows_sibling = false;  // The launch before it is another of the same call, which read the same indices.
  };
};

using MatmulOperations = OperationList<Matmul, AddOutliers, ApplyGate, SortChoices, SpreadRows, CombineRows>;

}  // namespace kernlet::op
