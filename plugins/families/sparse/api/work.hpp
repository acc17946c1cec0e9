// A sparse operation whose arguments have been checked, and where it may be cut.
#pragma once

#include "core/runtime/call.hpp"
#include "plugins/families/sparse/api/arguments.hpp"

namespace kernlet {

struct SparseWork {
  // Besides the batch and the rows.
  enum class Cut : uint8_t { kNothing, kLength, kColumnsIfStaged };

  const char* operation;
  SparseMatrix matrix;
  int64_t batches;
  int64_t length;
  Cut cut;
  kl_sparse_piece options;  // The scale, the flags and the types of operands 4 and 6.
  std::function<Operands(const SparsePart&)> operands;

  [[nodiscard]] SparsePart whole() const;
};

SparseWork spmm_work(const SparseMatrix& a, const DenseMatrices& b, const DenseMatrices& c,
                     const kl_spmm_options& options);
SparseWork sddmm_work(const DenseMatrices& a, const DenseMatrices& b, const SparseMatrix& c,
                      const kl_sddmm_options& options);
SparseWork softmax_work(const SparseMatrix& x, const Runs& mask, const kl_tensor& column_factors,
                        const kl_tensor& y_values, const kl_tensor& y_scales, double scale);

// In the units of the call's progress.
int64_t work_of(const Call& call, const SparseWork& work);

// In a call that has begun.
bool has_kernel(const Call& call, const SparseWork& work);
void run_steps(Call& call, const SparseWork& work);

// As the whole of a call.
void run_alone(Call& call, const SparseWork& work);

}  // namespace kernlet
