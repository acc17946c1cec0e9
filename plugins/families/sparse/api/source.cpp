#include "plugins/families/sparse/api/source.hpp"

#include "core/base/error.hpp"
#include "core/runtime/context.hpp"
#include "plugins/families/sparse/api/numbers.hpp"

namespace kernlet {
namespace {

void require_one_on_host(const char* name, const kl_tensor& tensor, const Shape& batch) {
  if (tensor.dtype == 0) return;
  if (tensor.device != KL_CPU) fail(KL_INVALID, "{} is marked as GPU memory; this call takes host memory", name);
  if (!batch.empty()) fail(KL_INVALID, "{} has a batch of {}; this call takes one matrix", name, shape_text(batch));
  if (tensor.data == nullptr && element_count(tensor) > 0) fail(KL_INVALID, "{} has a NULL pointer", name);
}

double number_at(const sparse::Matrices& matrix, int64_t row, int64_t column) {
  return load_number(matrix.line(0, matrix.by_columns ? column : row), matrix.dtype, matrix.by_columns ? row : column);
}

}  // namespace

sparse::Matrices on_host(const DenseMatrices& dense) {
  require_number(dense.name, dense.dtype);
  require_one_on_host(dense.name, dense.lines, dense.batch);
  return {static_cast<u8*>(dense.lines.data), dense.lines.strides[0], 0, dense.dtype, dense.by_columns};
}

void require_on_host(const SparseMatrix& matrix) {
  require_one_on_host(matrix.names.offsets, matrix.offsets, {});
  require_one_on_host(matrix.names.indices, matrix.indices, {});
  for (const Runs* runs : {&matrix.values, &matrix.scales}) require_one_on_host(runs->name, runs->matrix, runs->batch);
  if (matrix.values.exists()) require_number(matrix.values.name, matrix.values.dtype);
}

void throw_if_faulty(const sparse::Fault& fault) {
  if (fault.exists()) throw_if_reported({KL_BAD_DATA, fault.cause(), static_cast<uint64_t>(fault.index()) + 1});
}

RowSource::RowSource(const SparseMatrix& matrix) : rows(matrix.rows), columns(matrix.columns), sparse_(matrix) {
  require_on_host(matrix);
  const bool is_plain = matrix.values.exists() && (!matrix.scales.exists() || matrix.values.dtype == KL_F64);
  dtype = is_plain ? matrix.values.dtype : KL_F32;
}

RowSource::RowSource(const kl_sparse_source& source) {
  if ((source.sparse != nullptr) == (source.dense.dtype != 0))
    fail(KL_INVALID, "source has {}; expected one of them",
         source.sparse != nullptr ? "both dense and sparse" : "neither dense nor sparse");
  if (source.sparse != nullptr) {
    if (source.mask.dtype != 0) fail(KL_INVALID, "source.mask is set, but source.dense is not");
    *this = RowSource(read_sparse(KL_SPARSE_NAMES("source.sparse"), source.sparse));
  } else {
    const DenseMatrices dense = read_matrices("source.dense", &source.dense);
    dense_ = on_host(dense);
    rows = dense.rows;
    columns = dense.columns;
    dtype = dense.dtype;
  }
  if (source.mask.dtype != 0) {
    require_type("source.mask", source.mask.dtype, {KL_BOOL, KL_U8});
    const DenseMatrices mask = read_matrices("source.mask", &source.mask);
    mask.require_shape(rows, columns);
    mask_ = on_host(mask);
  }
  drops_zeros_ = (source.flags & KL_CONVERT_DROP_ZEROS) != 0;
}

void RowSource::read_sparse_row(const SparseMatrix& matrix, int64_t row, Cells& cells) const {
  const sparse::Pattern pattern = matrix.pattern();
  const int64_t band = row / matrix.vector_length;
  const auto* values = static_cast<const u8*>(matrix.values.matrix.data);
  sparse::Fault fault;
  const sparse::Span span = pattern.entries_of(band, fault);
  for (int64_t entry = span.begin; entry < span.end; ++entry) {
    const int64_t column = pattern.column_of(band, entry, fault);
    if (column < 0) continue;
    const int64_t place = pattern.value_place(entry, static_cast<int>(row % matrix.vector_length));
    const int64_t start = pattern.value_line(band, entry) * matrix.values.item_bytes;
    cells.push_back({column, matrix.values.exists() ? load_number(values + start, matrix.values.dtype, place) : 1});
  }
  throw_if_faulty(fault);

  if (!std::ranges::is_sorted(cells, {}, &Cell::column)) std::ranges::stable_sort(cells, {}, &Cell::column);
  size_t kept = 0;
  for (const Cell& cell : cells) {
    if (kept > 0 && cells[kept - 1].column == cell.column) {
      cells[kept - 1].value += cell.value;
    } else {
      cells[kept++] = cell;
    }
  }
  cells.resize(kept);
  if (!matrix.scales.exists()) return;
  const auto* scales = static_cast<const float*>(matrix.scales.matrix.data);
  for (Cell& cell : cells) cell.value *= scales[matrix.scale_index(row, cell.column / 2)];
}

void RowSource::read(int64_t row, Cells& cells) const {
  cells.clear();
  if (sparse_) {
    read_sparse_row(*sparse_, row, cells);
  } else {
    for (int64_t column = 0; column < columns; ++column) {
      if (number_at(mask_.dtype != 0 ? mask_ : dense_, row, column) != 0)
        cells.push_back({column, number_at(dense_, row, column)});
    }
  }
  if (drops_zeros_) std::erase_if(cells, [](const Cell& cell) { return cell.value == 0; });
}

}  // namespace kernlet
