// A sparse operation whose arguments have been checked, and where it may be cut.
#pragma once

#include "core/api/plans.hpp"
#include "plugins/families/sparse/api/arguments.hpp"

namespace kernlet {

constexpr TensorField kInSparse[] = {KL_TENSOR_FIELD(kl_sparse, offsets), KL_TENSOR_FIELD(kl_sparse, indices),
                                     KL_TENSOR_FIELD(kl_sparse, values), KL_TENSOR_FIELD(kl_sparse, scales)};

struct SparseWork {
  // Besides the batch and the rows.
  enum class Cut : uint8_t { kNothing, kLength, kColumnsIfStaged };

  const char* operation;
  SparseMatrix matrix;
  int64_t batches;
  int64_t length;
  Cut cut;
  op::OnSparse::Options options;  // The scale, and the elements of the operands besides the sparse matrix's.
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
