// The inner loops of the sparse products, in f32 or f64.
#pragma once

#include "core/formats/sparse/pattern.hpp"

namespace kernlet::cpu {

// Sums of so many products are exact in f32 for integers of 8 bits, and in f64 for those of 16.
constexpr int kExactTerms = 256;

// The rows of b that indices of 32 bits can name.
struct NarrowRows {
  const u8* data;
  u32 pitch;
  u32 first;
  u32 count;  // first + count is at most 2^31, so a negative index is outside.
};

// The pattern is CSR with all of its columns, which are fewer than 2^31.
template <class Real>
struct VectorProduct {
  sparse::Pattern pattern;
  const Real* weights;
  const Real* inputs;
};

template <class Real>
struct SparseLoops {
  // Finds each index's row. False if any is outside.
  bool (*locate_rows)(const NarrowRows& among, const int* indices, int count, const Real** rows);
  // Adds weights[i] * rows[i] for each i below `count` to `sums`, which has room for whole vectors.
  void (*add_rows)(const Real* const* rows, const Real* weights, int count, int length, Real* sums);
  Real (*dot)(const Real* a, const Real* b, int length);
  // For one row or more. False if any offset or index is faulty.
  bool (*multiply_vector)(const VectorProduct<Real>& product, i64 first_row, int rows, Real* sums);
};

}  // namespace kernlet::cpu
