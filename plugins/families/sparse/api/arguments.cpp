#include "plugins/families/sparse/api/arguments.hpp"

#include <bit>
#include <cmath>

#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"

namespace kernlet {
namespace {

constexpr int64_t kDeviceAlignment = 16;

// As read_tensor, but it also takes 4-bit types.
kl_tensor read_numbers(const char* name, const kl_tensor* given) {
  kl_tensor tensor = required(name, given);
  const int32_t dtype = tensor.dtype;
  if (dtype == KL_I4 || dtype == KL_U4) tensor.dtype = KL_U8;
  tensor = read_tensor(name, &tensor);
  tensor.dtype = dtype;
  return tensor;
}

kl_tensor as_bytes(const kl_tensor& tensor, int64_t lines, int64_t bytes, int64_t pitch) {
  return {tensor.data, tensor.device, tensor.device_id, KL_U8, 2, 1, {lines, bytes}, {pitch, 1}};
}

Runs read_runs(const char* name, const kl_tensor& given, const Shape& each, int64_t item_bytes) {
  const kl_tensor tensor = read_numbers(name, &given);
  const auto shape = shape_of(tensor);
  if (shape.size() < each.size() || !std::ranges::equal(shape.last(each.size()), each)) {
    fail(KL_INVALID, "{} has shape {}; expected it to end in {}", name, shape_text(shape), shape_text(each));
  }
  as_vector(name, tensor);
  const auto batch = shape.first(shape.size() - each.size());
  const int64_t bytes = each[0] * item_bytes;
  return {name,
          as_bytes(tensor, element_count(batch), bytes, bytes),
          {batch.begin(), batch.end()},
          tensor.dtype,
          item_bytes};
}

void require_device_alignment(const char* name, const kl_tensor& tensor) {
  if (tensor.device != KL_CPU && !is_aligned(tensor.data, kDeviceAlignment)) {
    fail(KL_UNSUPPORTED, "{}.data is {}; in a GPU's memory it must be aligned to {} bytes", name, tensor.data,
         kDeviceAlignment);
  }
}

}  // namespace

kl_tensor Runs::part(Range batches, Range items) const {
  if (!exists()) return {};
  return slice(matrix, batch.empty() ? Range{0, 1} : batches, {items.begin * item_bytes, items.end * item_bytes});
}

kl_tensor DenseMatrices::part(Range batches, Range of_rows, Range of_columns) const {
  if (batch.empty()) batches = {0, 1};
  const int64_t each = by_columns ? columns : rows;
  const Range own = by_columns ? of_columns : of_rows;
  const Range along = by_columns ? of_rows : of_columns;
  const Range all =
      batches.length() == 0 ? Range{} : Range{batches.begin * each + own.begin, (batches.end - 1) * each + own.end};
  return slice(lines, all, {sparse::bytes_for(dtype, along.begin), sparse::bytes_for(dtype, along.end)});
}

void DenseMatrices::require_shape(int64_t expected_rows, int64_t expected_columns) const {
  if (rows != expected_rows || columns != expected_columns) {
    fail(KL_INVALID, "{} has matrices of {} x {}; expected {} x {}", name, rows, columns, expected_rows,
         expected_columns);
  }
}

sparse::Pattern SparseMatrix::pattern() const {
  return {offsets.data,
          indices.data,
          {0, rows, rows},
          {0, columns, columns},
          {0, entries, entries},
          std::countr_zero(static_cast<uint32_t>(vector_length)),
          offsets.dtype == KL_I64,
          indices.dtype == KL_I64,
          is_two_of_four()};
}

Operands SparseMatrix::part(const TensorSlot& of_values, const SparsePart& part) const {
  using sparse::two_of_four::kBlockRows;
  const auto words_before = [&](int64_t row) {
    return static_cast<int64_t>(divide_up<int64_t>(row, kBlockRows) * sparse::two_of_four::slots_for(columns));
  };
  const Range own_offsets{part.rows.begin / vector_length, divide_up<int64_t>(part.rows.end, vector_length) + 1};
  const Range own_indices =
      is_two_of_four() ? Range{words_before(part.rows.begin), words_before(part.rows.end)} : part.entries;
  return {{op::OnSparse::kOffsets.named(names.offsets), slice(offsets, own_offsets)},
          {op::OnSparse::kIndices.named(names.indices), slice(indices, own_indices)},
          values.in(of_values, part.batches, part.entries)};
}

Operands SparseMatrix::whole(Access access) const {
  Operands all = part(op::OnSparse::kValues, {{}, {0, rows}, {0, columns}, {0, entries}, {}});
  all.emplace_back(scales.name, access, scales.part({}, {0, rows}));
  for (Operand& operand : all) operand.access = access;
  return all;
}

void SparseMatrix::require_vectors() const {
  if (is_two_of_four()) fail(KL_UNSUPPORTED, "{}.layout is KL_SPARSE_2_OF_4; this call takes vectors", names.whole);
}

kl_tensor read_indices(const char* name, const kl_tensor& given, std::initializer_list<int32_t> types, Shape shape) {
  require_type(name, given.dtype, types);
  const kl_tensor tensor = read_tensor(name, &given);
  if (shape[0] < 0) shape[0] = element_count(tensor);
  if (extents_of(tensor) != shape)
    fail(KL_INVALID, "{} has shape {}; expected {}", name, shape_text(shape_of(tensor)), shape_text(shape));
  return as_vector(name, tensor);
}

kl_sparse read_sparse_layout(const char* name, const kl_sparse* given) {
  kl_sparse a = read_struct(name, &required(name, given));
  if (a.layout != KL_SPARSE_VECTORS && a.layout != KL_SPARSE_2_OF_4)
    fail(KL_UNSUPPORTED, "{}.layout is {}; expected KL_SPARSE_VECTORS or KL_SPARSE_2_OF_4", name, a.layout);
  if (a.vector_length == 0) a.vector_length = 1;
  const bool has_vectors = a.layout == KL_SPARSE_VECTORS;
  if (!std::has_single_bit(static_cast<uint32_t>(a.vector_length)) || a.vector_length < 0 ||
      a.vector_length > (has_vectors ? sparse::kLongestVector : 1)) {
    fail(KL_INVALID, "{}.vector_length is {}; expected {}", name, a.vector_length,
         has_vectors ? "1, 2, 4 or 8" : "1 for 2:4");
  }
  return a;
}

SparseMatrix read_sparse(const SparseNames& names, const kl_sparse* given) {
  const kl_sparse a = read_sparse_layout(names.whole, given);
  if (std::min(a.rows, a.columns) < 0 || std::max(a.rows, a.columns) > kLargestSize)
    fail(KL_INVALID, "{} is {} x {}, which is negative or too large", names.whole, a.rows, a.columns);
  SparseMatrix matrix{names, a.layout, a.vector_length, a.rows, a.columns, a.rows, {}, {}, {}, {}};
  if (matrix.is_two_of_four()) {
    const Shape words = {divide_up<int64_t>(a.rows, sparse::two_of_four::kBlockRows),
                         sparse::two_of_four::slots_for(a.columns)};
    matrix.indices = read_indices(names.indices, a.indices, {KL_U32}, words);
    require_device_alignment(names.indices, matrix.indices);
    require_type(names.values, a.values.dtype, {KL_F16, KL_BF16, KL_I8, KL_U8, KL_I4});
  } else {
    matrix.offsets = read_indices(names.offsets, a.offsets, {KL_I32, KL_I64}, {matrix.bands() + 1});
    matrix.indices = read_indices(names.indices, a.indices, {KL_I32, KL_I64}, {-1});
    matrix.entries = matrix.indices.shape[0];
    if (a.rows == 0 && matrix.entries > 0)
      fail(KL_INVALID, "{} has {} entries, but no rows", names.whole, matrix.entries);
  }
  matrix.values = read_values(names.values, a.values, matrix);
  if (matrix.has_block_scales() && a.scales.dtype != 0) {
    const int64_t in_row = sparse::two_of_four::scales_for(a.columns);
    require_type(names.scales, a.scales.dtype, {KL_F32});
    matrix.scales = read_runs(names.scales, a.scales, {a.rows, in_row}, in_row * int64_t{sizeof(float)});
  } else {
    matrix.scales = read_scales(names.scales, a.scales, a.rows);
  }
  return matrix;
}

Runs read_values(const char* name, const kl_tensor& given, const SparseMatrix& matrix) {
  if (given.dtype == 0) return {.name = name};
  const int64_t width = matrix.is_two_of_four() ? sparse::two_of_four::slots_for(matrix.columns) : matrix.vector_length;
  Shape each = {matrix.entries, width};
  if (width == 1 && given.rank == 1 && sparse::bits_in(given.dtype) >= 8) each.pop_back();
  Runs values = read_runs(name, given, each, sparse::bytes_for(given.dtype, width));
  require_device_alignment(name, values.matrix);
  return values;
}

Runs read_scales(const char* name, const kl_tensor& given, int64_t count) {
  if (given.dtype == 0) return {.name = name};
  require_type(name, given.dtype, {KL_F32});
  return read_runs(name, given, {count}, sizeof(float));
}

DenseMatrices read_matrices(const char* name, const kl_tensor* given) {
  kl_tensor tensor = read_numbers(name, given);
  if (tensor.rank < 2) fail(KL_INVALID, "{} has shape {}; expected a matrix", name, shape_text(shape_of(tensor)));
  const int last = tensor.rank - 1;
  const int32_t dtype = tensor.dtype;
  DenseMatrices dense{
      name, {}, {tensor.shape, tensor.shape + last - 1}, dtype, tensor.shape[last - 1], tensor.shape[last], false};
  // Only for 4-bit types is a single column stored differently by rows and by columns.
  dense.by_columns = tensor.strided != 0 && tensor.strides[last] != 1 && tensor.strides[last - 1] == 1;
  if (dense.by_columns) {
    std::swap(tensor.shape[last], tensor.shape[last - 1]);
    std::swap(tensor.strides[last], tensor.strides[last - 1]);
  }
  if (sparse::bits_in(dtype) == 4) tensor.dtype = KL_U8;
  const kl_tensor lines = as_matrix(name, tensor);
  if (sparse::bits_in(dtype) == 4 && tensor.strided != 0 && lines.shape[0] > 1 && element_count(lines) > 0 &&
      lines.strides[0] % 2 != 0)
    fail(KL_UNSUPPORTED, "{} has a stride of {}; with 4 bits it must be even", name, lines.strides[0]);
  dense.lines = as_bytes(lines, lines.shape[0], sparse::bytes_for(dtype, lines.shape[1]),
                         sparse::bytes_for(dtype, lines.strides[0]));
  return dense;
}

void require_batch(const char* name, const Shape& batch, const char* output_name, const Shape& output_batch) {
  if (!batch.empty() && batch != output_batch) {
    fail(KL_INVALID, "{} has a batch of {}; expected none, or {} as {} has", name, shape_text(batch),
         shape_text(output_batch), output_name);
  }
}

void require_type(const char* name, int32_t dtype, std::initializer_list<int32_t> allowed) {
  if (std::ranges::count(allowed, dtype) > 0) return;
  std::string list;
  for (const int32_t& each : allowed)
    list += (list.empty() ? "" : &each + 1 == allowed.end() ? " or " : ", ") + dtype_name(each);
  fail(KL_INVALID, "{}.dtype is {}; expected {}", name, dtype == 0 ? "0" : dtype_name(dtype), list);
}

double read_scale(double given, double by_default) {
  if (!std::isfinite(given)) fail(KL_INVALID, "options.scale is {}; expected a finite number", given);
  return given != 0 ? given : by_default;
}

}  // namespace kernlet
