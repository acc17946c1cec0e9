// The operations of the quantize family. A quantized tensor has rank 1 if its format ignores where rows end, and
// otherwise rank 2.
#pragma once

#include "core/base/operation.hpp"

namespace kernlet::op {

// Encodes the vector x. A fault's index counts along the whole of kValues.
struct Quantize {
  static constexpr const char* kName = "quantize";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr QuantizedSlot kQ{1, "q", Access::kWrite};
  // Optional, f32: written in place of q's scales, for NestScales.
  static constexpr TensorSlot kScales{2, "the scales", Access::kWrite};
  // Optional, f32: map8's table, or the largest magnitude of a tensor with one scale.
  static constexpr TensorSlot kGiven{3, "the table or the largest value"};
  enum Axis : uint8_t { kValues };
};

// The same by a search for each block's scales.
struct Search : Quantize {
  static constexpr const char* kName = "search";
  static constexpr TensorSlot kImportance{4, "options.importance"};  // Optional. Every piece gets the whole vector.

  // Of the caller's tensor: the length of a row, and the values for each row of the importance.
  struct Options {
    int64_t columns = 1;
    int64_t matrix_values = 1;
  };
};

// As kl_round_columns, for some rows. x, y and the feedback are vectors.
struct RoundColumns {
  static constexpr const char* kName = "round_columns";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr TensorSlot kColumns{1, "columns"};
  static constexpr TensorSlot kFeedback{2, "feedback"};
  static constexpr QuantizedSlot kQ{3, "q", Access::kUpdate};
  static constexpr TensorSlot kY{4, "y", Access::kWrite};
  enum Axis : uint8_t { kRows };
};

// Checks and copies the 256 f32 given, or writes the dynamic map. A faulty table becomes NaN.
struct SetTable {
  static constexpr const char* kName = "set_table";
  static constexpr TensorSlot kGiven{0, "options.table"};
  static constexpr TensorSlot kTable{1, "the table", Access::kWrite};
};

// Raises one f32 to the largest magnitude in the vector x, comparing bits.
struct FindLargest {
  static constexpr const char* kName = "find_largest";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr TensorSlot kLargest{1, "the largest value", Access::kUpdate};
};

// Adds f32 scales to the 32 u64 bins of core/formats/nested_scales.hpp, and their count to a last sum.
struct SumScales {
  static constexpr const char* kName = "sum_scales";
  static constexpr TensorSlot kScales{0, "the scales"};
  static constexpr TensorSlot kSums{1, "the sums", Access::kUpdate};
};

// Writes the nested scales, the table and the offset of q, which has no codes. It also runs for no scales.
struct NestScales {
  static constexpr const char* kName = "nest_scales";
  static constexpr TensorSlot kScales{0, "the scales"};
  static constexpr TensorSlot kSums{1, "the sums"};
  static constexpr QuantizedSlot kQ{2, "q", Access::kWrite};
};

// Decodes q to the vector y, or the rows that the indices name. q then holds a part of kTableRows, and y keeps what it
// has for the rows outside that.
struct Dequantize {
  static constexpr const char* kName = "dequantize";
  static constexpr QuantizedSlot kQ{0, "q"};
  static constexpr TensorSlot kY{1, "y", Access::kWrite};
  static constexpr TensorSlot kIndices{2, "indices"};
  enum Axis : uint8_t { kWanted, kTableRows };  // The first counts indices, or without them values.
};

// The same for a q of KL_FORMAT_DENSE, always with indices.
struct GatherPlain : Dequantize {
  static constexpr const char* kName = "gather_plain";
};

// LLM.int8: sets bit k % 32 of u32 word k / 32 if column k of the matrix x holds an outlier. The first piece of kTokens
// clears the other bits.
struct FindOutliers {
  static constexpr const char* kName = "find_outliers";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr TensorSlot kOutliers{1, "the outliers", Access::kUpdate};
  enum Axis : uint8_t { kTokens };

  struct Options {
    float outlier_threshold = 0;
  };
};

// Encodes the matrix x for a product of two 8-bit operands, with zeros for its outliers. NaN and infinity are not
// reported.
struct QuantizeInputs {
  static constexpr const char* kName = "quantize_inputs";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr QuantizedSlot kQ{1, "the codes of x", Access::kWrite};
  static constexpr TensorSlot kOutliers{2, "the outliers"};  // Optional.
  enum Axis : uint8_t { kTokens };
  using Options = FindOutliers::Options;
};

using QuantizeOperations = OperationList<Quantize, Search, RoundColumns, SetTable, FindLargest, SumScales, NestScales,
                                         Dequantize, GatherPlain, FindOutliers, QuantizeInputs>;

}  // namespace kernlet::op
