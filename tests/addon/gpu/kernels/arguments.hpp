// What the host passes to the example's kernels.
#pragma once

#include "plugins/kernels/strided.hpp"

namespace kernlet::kernels {

struct AddArguments {
  Piece piece;
  Strided x;
  Strided b;
  Strided y;
  float alpha;
};

struct NormArguments {
  Piece piece;
  Strided x;
  Strided weight;
  Strided y;
  Report* report;
  float epsilon;
};

constexpr Report::Cause kBadRow = Report::kFirstOfAddon;  // EXAMPLE_CAUSE_BAD_ROW, which device code cannot include.

}  // namespace kernlet::kernels
