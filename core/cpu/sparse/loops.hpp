// The inner loops of the sparse products, in f32 or f64.
#pragma once

#include "core/formats/sparse/pattern.hpp"

namespace kernlet::cpu {

// A sum of this many products is exact in f32 for integers of 8 bits, and in f64 for those of 16.
constexpr int kExactTerms = 256;

// The rows of b that indices of 32 bits can name.
struct NarrowRows {
  const u8* data;
  u32 pitch;
  u32 first;
  u32 count;  // first + count is at most 2^31, so a negative index is outside.
};

// A sparse matrix times a vector. The pattern is CSR with all of its columns, which are fewer than 2^31.
template <class Real>
struct Spmv {
  sparse::Pattern pattern;
  const Real* weights;
  const Real* inputs;
  bool has_even_rows;  // Most rows are as long as the one before, as in a stencil.
};

template <class Real>
struct SparseLoops {
  // Finds each index's row. Returns false if any is outside.
  bool (*locate_rows)(const NarrowRows& among, const int* indices, int count, const Real** rows);
  // Adds weights[i] * rows[i] for each i below `count` to `sums`, which has room for whole vectors.
  void (*add_rows)(const Real* const* rows, const Real* weights, int count, int length, Real* sums);
  Real (*dot)(const Real* a, const Real* b, int length);
  // Computes one row or more. Returns false if any offset or index is faulty.
  bool (*spmv)(const Spmv<Real>& product, i64 first_row, int rows, Real* sums);
};

}  // namespace kernlet::cpu
