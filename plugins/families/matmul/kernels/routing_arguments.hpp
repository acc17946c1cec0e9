// What the host passes to the kernels that lie between a layer's products.
#pragma once

#include "core/formats/gate.hpp"
#include "plugins/kernels/base.hpp"

namespace kernlet::kernels {

struct MatrixView {
  void* data;
  i64 stride;  // In values.
  int dtype;
};

struct SortArguments {
  const void* indices;
  int* counts;
  int* places;
  Report* report;
  i64 first_choice;  // For reports.
  int choices;
  int experts;
  bool wide_indices;
};

// For the kernels whose threads each take an octet of a row of `to`, or in spread_rows of a choice.
struct RowArguments {
  MatrixView from;
  MatrixView up;  // For apply_gate. Null if `from` holds the gate and the up values in turns.
  MatrixView to;
  Gate gate;
  const int* places;
  const void* routing;
  int routing_dtype;
  int slots;  // The choices for each row of x, or of y.
  i64 rows;
  i64 columns;
};

}  // namespace kernlet::kernels
