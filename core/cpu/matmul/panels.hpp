// Matmul by panels: a few rows of weights are decoded into the L1 cache and multiplied by a batch of tokens, which
// the scratch holds as f32. This is the part that needs no vectors.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/cpu/matmul/operands.hpp"
#include "core/formats/table4.hpp"

namespace kernlet::cpu {

constexpr int kRowsAtOnce = 4;
constexpr int kPanelValues = 4096;
constexpr int kBatchTokens = 64;

struct TokenBatch {
  const float* values;  // Each row is padded with zeros to `stride`.
  int64_t stride;
  int64_t first;
  int count;
};

// Computes the outputs of a batch for weight rows [begin, end).
using RowsKernel = void (*)(const MatmulOperands& op, const TokenBatch& batch, int64_t begin, int64_t end);

void matmul_by_panels(const Job& job, RowsKernel kernel);

}  // namespace kernlet::cpu
