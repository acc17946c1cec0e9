// The rows of a matrix on the host, however it is stored.
#pragma once

#include <optional>

#include "plugins/families/sparse/api/arguments.hpp"

namespace kernlet {

struct Cell {
  int64_t column;
  double value;
};
using Cells = std::vector<Cell>;

class RowSource {
 public:
  explicit RowSource(const kl_sparse_source& source);
  explicit RowSource(const SparseMatrix& matrix);

  // In rising order of columns, with duplicates summed and scales applied.
  void read(int64_t row, Cells& cells) const;

  int64_t rows = 0;
  int64_t columns = 0;
  int32_t dtype = 0;  // One that holds the values.

 private:
  void read_sparse_row(const SparseMatrix& matrix, int64_t row, Cells& cells) const;

  std::optional<SparseMatrix> sparse_;
  sparse::Matrices dense_{};
  sparse::Matrices mask_{};
  bool drops_zeros_ = false;
};

// The conversions take one matrix, in host memory.
sparse::Matrices on_host(const DenseMatrices& dense);
void require_on_host(const SparseMatrix& matrix);

void throw_if_faulty(const sparse::Fault& fault);

}  // namespace kernlet
