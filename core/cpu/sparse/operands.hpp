// The operands of the sparse products as f32 or f64, which hold every type exactly.
#pragma once

#include "core/cpu/sparse/bands.hpp"
#include "core/cpu/variants/variant.hpp"
#include "plugins/families/sparse/jobs.hpp"

namespace kernlet::cpu {

inline bool needs_doubles(const sparse::Product& p) {
  const bool has_long_integers =
      sparse::is_integer(p.b.dtype) && greater(sparse::bits_in(p.a.dtype), sparse::bits_in(p.b.dtype)) > 8;
  return has_long_integers || p.b.dtype == KL_F64;
}

template <class Real>
const SparseLoops<Real>& sparse_loops(const Variant& variant) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    return variant.sparse_floats;
  } else {
    return variant.sparse_doubles;
  }
}

template <class Real>
constexpr int kDtypeOf = sizeof(Real) == sizeof(float) ? KL_F32 : KL_F64;

template <class Real>
Real number_at(const sparse::Matrices& matrices, i64 batch, i64 row, i64 column) {
  return sparse::is_integer(matrices.dtype) ? static_cast<Real>(matrices.at<int>(batch, row, column))
                                            : matrices.at<Real>(batch, row, column);
}

template <class Real>
bool is_ready(const sparse::Matrices& matrices) {
  return matrices.dtype == kDtypeOf<Real> && !matrices.by_columns;
}

// A slice of a row as Real: in place if it needs no conversion, and otherwise converted into `buffer`.
template <class Real>
[[gnu::noinline]] const Real* slice_of(const Variant& variant, const sparse::Matrices& matrices, i64 batch, i64 row,
                                       i64 first, int count, Real* buffer) {
  if (is_ready<Real>(matrices)) return reinterpret_cast<const Real*>(matrices.line(batch, row)) + first;
  if constexpr (sizeof(Real) == sizeof(float)) {
    if (!matrices.by_columns && is_float_dtype(matrices.dtype)) {
      variant.widen(matrices.line(batch, row) + first * sizeof(u16), matrices.dtype, count, buffer);
      return buffer;
    }
  }
  for (int i = 0; i < count; ++i) buffer[i] = number_at<Real>(matrices, batch, row, first + i);
  return buffer;
}

void spmm_reference(const Job& job);
void sddmm_reference(const Job& job);

}  // namespace kernlet::cpu
