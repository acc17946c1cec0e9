// The operands of the sparse calls, checked, and as the bytes that the runtime moves.
#pragma once

#include "core/base/tensors.hpp"
#include "core/formats/sparse/pattern.hpp"
#include "core/runtime/operand.hpp"
#include "plugins/families/sparse/operations.hpp"

namespace kernlet {

// What a piece of a sparse operation holds. The middle three are of the sparse matrix.
struct SparsePart {
  Range batches;
  Range rows;
  Range columns;
  Range entries;
  Range length;
};

// A packed run of elements for each matrix of a batch, or one for all: the values of a sparse matrix, or scales.
struct Runs {
  const char* name = "";
  kl_tensor matrix{};  // A row of bytes for each. Type 0 marks them as absent.
  Shape batch = {};
  int32_t dtype = 0;
  int64_t item_bytes = 0;  // Of what `part` counts in: a vector, a row of 2:4, or a row's scales.

  [[nodiscard]] bool exists() const { return dtype != 0; }
  [[nodiscard]] kl_tensor part(Range batches, Range items) const;
  [[nodiscard]] Operand in(const TensorSlot& slot, Range batches, Range items) const {
    return {slot.named(name), part(batches, items)};
  }
};

struct DenseMatrices {
  const char* name;
  kl_tensor lines;  // Bytes. A line is a row, or else a column.
  Shape batch;
  int32_t dtype;
  int64_t rows;
  int64_t columns;
  bool by_columns;

  // Several matrices are taken whole.
  [[nodiscard]] kl_tensor part(Range batches, Range of_rows, Range of_columns) const;
  [[nodiscard]] Operand in(const TensorSlot& slot, Range batches, Range of_rows, Range of_columns) const {
    return {slot.named(name), part(batches, of_rows, of_columns)};
  }
  [[nodiscard]] op::OnSparse::Elements elements() const { return {dtype, by_columns}; }
  void require_shape(int64_t expected_rows, int64_t expected_columns) const;
};

struct SparseNames {
  const char* whole;
  const char* offsets;
  const char* indices;
  const char* values;
  const char* scales;
};
#define KL_SPARSE_NAMES(name) SparseNames{name, name ".offsets", name ".indices", name ".values", name ".scales"}

struct SparseMatrix {
  SparseNames names;
  int32_t layout;
  int32_t vector_length;
  int64_t rows;
  int64_t columns;
  int64_t entries;  // For 2:4, the rows.
  kl_tensor offsets;
  kl_tensor indices;
  Runs values;
  Runs scales;

  [[nodiscard]] bool is_two_of_four() const { return layout == KL_SPARSE_2_OF_4; }
  [[nodiscard]] bool has_block_scales() const { return is_two_of_four() && values.dtype == KL_I4; }
  // The place in `scales` of the factor for one of a row's entries.
  [[nodiscard]] int64_t scale_index(int64_t row, int64_t entry) const {
    namespace layout = sparse::two_of_four;
    return has_block_scales() ? row * layout::scales_for(columns) + entry / layout::kScaledSlots : row;
  }
  [[nodiscard]] int64_t bands() const { return divide_up<int64_t>(rows, vector_length); }
  [[nodiscard]] sparse::Pattern pattern() const;
  // The offsets, the indices and the values.
  [[nodiscard]] Operands part(const TensorSlot& of_values, const SparsePart& part) const;
  // Those and the scales, of a matrix with no batch.
  [[nodiscard]] Operands whole(Access access) const;
  void require_vectors() const;
};

// As a vector. An extent of -1 may be any.
kl_tensor read_indices(const char* name, const kl_tensor& given, std::initializer_list<int32_t> types, Shape shape);

// Checks the fields before the tensors, and sets their defaults.
kl_sparse read_sparse_layout(const char* name, const kl_sparse* given);
SparseMatrix read_sparse(const SparseNames& names, const kl_sparse* given);

// These two give absent runs for a tensor of type 0.
Runs read_values(const char* name, const kl_tensor& given, const SparseMatrix& matrix);
Runs read_scales(const char* name, const kl_tensor& given, int64_t count);

DenseMatrices read_matrices(const char* name, const kl_tensor* given);

// An input has the output's batch, or none.
void require_batch(const char* name, const Shape& batch, const char* output_name, const Shape& output_batch);
void require_type(const char* name, int32_t dtype, std::initializer_list<int32_t> allowed);

// 0 gives the default.
double read_scale(double given, double by_default = 1);

}  // namespace kernlet
