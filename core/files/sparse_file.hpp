// Sparse matrices in text files: Matrix Market, and DLMC's smtx.
#pragma once

#include "core/client/sparse.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::files {

// It takes memory for its entries only, whatever its size.
struct SparseFile {
  struct Cell {
    int32_t row;
    int32_t column;
    double value;
  };

  std::string kind;  // "mtx" or "smtx"
  uint64_t bytes = 0;
  std::string field = "pattern";  // Or "real" or "integer".
  std::string symmetry = "general";
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stored_entries = 0;
  std::vector<Cell> cells = {};  // With both halves of a symmetric matrix.

  // Sorts the cells by row and column, and sums duplicates.
  void put_in_order();
  // With f64 values.
  [[nodiscard]] HostSparse csr() const;
};

SparseFile read_matrix_market(const MappedFile& file);
SparseFile read_smtx(const MappedFile& file);

// Nothing unless the path is a file whose start or whose name is of these kinds.
std::optional<SparseFile> read_if_sparse(const std::string& path);
SparseFile read_sparse_file(const std::string& path);

}  // namespace kernlet::files
