// Makes sparse matrices, their transposes, and dense ones of them, on the host.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/api/boundary.hpp"
#include "core/runtime/host_device.hpp"
#include "core/runtime/placement.hpp"
#include "plugins/families/sparse/api/numbers.hpp"
#include "plugins/families/sparse/api/selection.hpp"

namespace kernlet {
namespace {

namespace two_of_four = sparse::two_of_four;

kl_sparse_source read_source(const kl_sparse_source* given) {
  const auto source = read_struct("source", &required("source", given), KL_CONVERT_PRUNE | KL_CONVERT_DROP_ZEROS);
  if (source.bits != 0 && (source.bits < 2 || source.bits > 16))
    fail(KL_INVALID, "source.bits is {}; expected 0, or 2 to 16", source.bits);
  return source;
}

void require_room_for_bits(int32_t dtype, int64_t bits) {
  if (bits != 0 && (!sparse::is_integer(dtype) || sparse::bits_in(dtype) < bits))
    fail(KL_INVALID, "a.values.dtype is {}; expected integers of at least {} bits", dtype_name(dtype), bits);
}

void store_or_fail(u8* line, int32_t dtype, int64_t index, int64_t row, const Cell& cell) {
  if (!store_number(line, dtype, index, cell.value)) {
    fail(KL_BAD_DATA, "the value at row {} and column {} is {}, which {} cannot hold", row, cell.column, cell.value,
         dtype_name(dtype));
  }
}

void store_index(const kl_tensor& indices, const char* name, int64_t at, int64_t index) {
  if (indices.dtype == KL_I64) {
    static_cast<int64_t*>(indices.data)[at] = index;
  } else if (index <= INT32_MAX) {
    static_cast<int32_t*>(indices.data)[at] = static_cast<int32_t>(index);
  } else {
    fail(KL_INVALID, "{}.dtype is i32, which cannot hold {}", name, index);
  }
}

// An output that is also an input would be lost.
void require_apart(Operands written, const kl_sparse_source& source) {
  if (source.sparse != nullptr) {
    const SparseMatrix from = read_sparse(KL_SPARSE_NAMES("the source"), source.sparse);
    for (const Operand& each : from.whole(Access::kRead)) written.push_back(each);
  }
  for (const kl_tensor* dense : {&source.dense, &source.mask}) {
    if (dense->dtype != 0) written.emplace_back("the source", Access::kRead, read_matrices("the source", dense).lines);
  }
  HostDevice host;
  check_memory(written, host, nullptr);
}

int64_t count_entries(const Selection& selection) {
  int64_t entries = 0;
  selection.for_each_band([&](int64_t, const Vectors& vectors) { entries += std::ssize(vectors); });
  return entries;
}

void init(const kl_sparse_source& source, kl_sparse& given) {
  kl_sparse a = read_sparse_layout("a", &given);
  const Selection selection(source, a);
  const bool has_vectors = a.layout == KL_SPARSE_VECTORS;
  int32_t dtype = a.values.dtype != 0 ? a.values.dtype : selection.source().dtype;
  if (a.values.dtype == 0 && source.bits != 0)
    dtype = source.bits > 8 ? KL_I16 : source.bits > 4 || !has_vectors ? KL_I8 : KL_I4;
  require_number("a.values", dtype);
  require_room_for_bits(dtype, source.bits);

  a.rows = selection.source().rows;
  a.columns = selection.source().columns;
  const auto describe = [](int32_t type, const Shape& shape) { return host_tensor(nullptr, type, shape); };
  a.scales = source.bits != 0 ? describe(KL_F32, {a.rows}) : kl_tensor{};
  if (has_vectors) {
    const int64_t entries = count_entries(selection);
    a.offsets = describe(entries > INT32_MAX ? KL_I64 : KL_I32, {divide_up<int64_t>(a.rows, a.vector_length) + 1});
    a.indices = describe(a.columns > INT32_MAX ? KL_I64 : KL_I32, {entries});
    a.values = describe(dtype, {entries, a.vector_length});
    if (a.vector_length == 1 && sparse::bits_in(dtype) >= 8) a.values = describe(dtype, {entries});
  } else {
    const int64_t slots = two_of_four::slots_for(a.columns);
    a.offsets = {};
    a.indices = describe(KL_U32, {divide_up<int64_t>(a.rows, two_of_four::kBlockRows), slots});
    a.values = describe(dtype, {a.rows, slots});
    if (dtype == KL_I4 && source.bits != 0) a.scales = describe(KL_F32, {a.rows, two_of_four::scales_for(a.columns)});
  }
  read_sparse(KL_SPARSE_NAMES("a"), &a);
  a.size = given.size;
  std::memcpy(&given, &a, std::min<size_t>(a.size, sizeof(a)));
}

// Its largest magnitude gets the highest code.
float scale_of(int64_t row, int inside, std::span<const Vector> vectors, double highest) {
  double largest = 0;
  for (const Vector& vector : vectors) {
    const double value = vector.values[inside];
    if (!std::isfinite(value) || std::abs(value) > FLT_MAX)
      fail(KL_BAD_DATA, "the value at row {} and column {} is {}, which cannot be quantized", row, vector.column,
           value);
    largest = std::max(largest, std::abs(value));
  }
  return largest == 0 ? 0 : std::max(static_cast<float>(largest / highest), FLT_MIN);
}

// Writes values that share their rows' scales.
void write_values(const SparseMatrix& a, int64_t band, int64_t first, std::span<const Vector> vectors, int64_t bits) {
  const sparse::Pattern pattern = a.pattern();
  const int32_t dtype = a.values.dtype;
  for (int inside = 0; inside < pattern.rows_in(band); ++inside) {
    const int64_t row = band * a.vector_length + inside;
    float scale = 0;
    if (bits != 0) {
      scale = scale_of(row, inside, vectors, (1 << (bits - (sparse::is_signed(dtype) ? 1 : 0))) - 1);
      static_cast<float*>(a.scales.matrix.data)[a.scale_index(row, first)] = scale;
    }
    for (int64_t entry = first; const Vector& vector : vectors) {
      const double value = vector.values[inside];
      const bool is_refused = value < 0 && !sparse::is_signed(dtype);
      u8* line = static_cast<u8*>(a.values.matrix.data) + pattern.value_line(band, entry) * a.values.item_bytes;
      store_or_fail(line, dtype, pattern.value_place(entry++, inside), row,
                    {vector.column, scale == 0 || is_refused ? value : std::nearbyint(value / scale)});
    }
  }
}

void write_places(const SparseMatrix& a, int64_t row, const Vectors& kept) {
  for (int64_t slot = 0; slot < std::ssize(kept); ++slot) {
    u32& word = static_cast<u32*>(a.indices.data)[two_of_four::word_of(row, slot, std::ssize(kept))];
    const int shift = two_of_four::shift_of(row, slot);
    word = (word & ~(3U << shift)) | static_cast<u32>(kept[slot].column % 4) << shift;
  }
}

void convert(const kl_sparse_source& source, const kl_sparse* given) {
  const SparseMatrix a = read_sparse(KL_SPARSE_NAMES("a"), given);
  require_on_host(a);
  const Selection selection(source, read_sparse_layout("a", given));
  const RowSource& from = selection.source();
  if (a.rows != from.rows || a.columns != from.columns)
    fail(KL_INVALID, "a is {} x {}, and the source {} x {}; call kl_sparse_init", a.rows, a.columns, from.rows,
         from.columns);
  require_room_for_bits(a.values.dtype, source.bits);
  if (a.scales.exists() != (source.bits != 0))
    fail(KL_INVALID, "a.scales must be set if source.bits is, and only then");
  require_apart(a.whole(Access::kWrite), source);

  if (a.is_two_of_four()) {
    std::fill_n(static_cast<u32*>(a.indices.data), a.indices.shape[0], two_of_four::kFirstTwo);
  } else {
    store_index(a.offsets, a.names.offsets, 0, 0);
  }
  std::fill_n(static_cast<u8*>(a.values.matrix.data), a.entries * a.values.item_bytes, 0);
  int64_t entries = 0;
  selection.for_each_band([&](int64_t band, const Vectors& vectors) {
    const int64_t first = entries;
    if (a.is_two_of_four()) {
      write_places(a, band, vectors);
    } else {
      if (entries += std::ssize(vectors); entries > a.entries) return;
      for (int64_t entry = first; entry < entries; ++entry)
        store_index(a.indices, a.names.indices, entry, vectors[entry - first].column);
      store_index(a.offsets, a.names.offsets, band + 1, entries);
    }
    if (a.has_block_scales()) {
      for (std::span<const Vector> left = vectors; !left.empty();) {
        const size_t count = std::min<size_t>(left.size(), two_of_four::kScaledSlots);
        write_values(a, band, left.data() - vectors.data(), left.first(count), source.bits);
        left = left.subspan(count);
      }
    } else if (a.values.exists()) {
      write_values(a, band, first, vectors, source.bits);
    }
  });
  if (!a.is_two_of_four() && entries != a.entries)
    fail(KL_INVALID, "a has {} entries, and the source gives {}; call kl_sparse_init", a.entries, entries);
}

void expand(const kl_sparse* given, const DenseMatrices& dense) {
  const RowSource source(read_sparse(KL_SPARSE_NAMES("a"), given));
  dense.require_shape(source.rows, source.columns);
  const sparse::Matrices to = on_host(dense);
  auto stored = sized<kl_sparse_source>();
  stored.sparse = given;
  require_apart({{dense.name, Access::kWrite, dense.lines}}, stored);
  for (int64_t line = 0; line < dense.lines.shape[0] && dense.lines.shape[1] > 0; ++line)
    std::fill_n(to.line(0, line), dense.lines.shape[1], 0);
  Cells cells;
  for (int64_t row = 0; row < source.rows; ++row) {
    source.read(row, cells);
    for (const Cell& cell : cells)
      store_or_fail(to.line(0, to.by_columns ? cell.column : row), to.dtype, to.by_columns ? row : cell.column, row,
                    cell);
  }
}

// A counting sort by column, which keeps duplicates and leaves each new row's columns rising.
void transpose(const SparseMatrix& a, const SparseMatrix& to, const kl_tensor* given_order) {
  for (const SparseMatrix* each : {&a, &to}) {
    require_on_host(*each);
    if (each->is_two_of_four() || each->vector_length > 1)
      fail(KL_UNSUPPORTED, "{} is not CSR; kl_sparse_convert makes that of any layout", each->names.whole);
  }
  if (to.rows != a.columns || to.columns != a.rows || to.entries != a.entries) {
    fail(KL_INVALID, "transposed is {} x {} with {} entries; expected {} x {} with {}", to.rows, to.columns, to.entries,
         a.columns, a.rows, a.entries);
  }
  const kl_tensor order = read_indices("order", required("order", given_order), {KL_I32, KL_I64}, {a.entries});
  if (order.device != KL_CPU) fail(KL_INVALID, "order is marked as GPU memory; this call takes host memory");
  HostDevice host;
  check_memory({{"a.offsets", Access::kRead, a.offsets},
                {"a.indices", Access::kRead, a.indices},
                {to.names.offsets, Access::kWrite, to.offsets},
                {to.names.indices, Access::kWrite, to.indices},
                {"order", Access::kWrite, order}},
               host, nullptr);

  const sparse::Pattern pattern = a.pattern();
  std::vector<int64_t> next(a.columns + 1);
  sparse::Fault fault;
  for (int64_t row = 0; row < a.rows; ++row) {
    const sparse::Span span = pattern.vectors_of(row, fault);
    for (int64_t entry = span.begin; entry < span.end; ++entry)
      ++next[std::max<int64_t>(pattern.column_of(row, entry, fault) + 1, 0)];
  }
  throw_if_faulty(fault);
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int64_t column = 0; column <= a.columns; ++column)
    store_index(to.offsets, to.names.offsets, column, next[column]);
  for (int64_t row = 0; row < a.rows; ++row) {
    const sparse::Span span = pattern.vectors_of(row, fault);
    for (int64_t entry = span.begin; entry < span.end; ++entry) {
      const int64_t place = next[pattern.index_of(entry)]++;
      store_index(to.indices, to.names.indices, place, row);
      store_index(order, "order", place, entry);
    }
  }
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_sparse_init(const kl_sparse_source* source, kl_sparse* a) {
  return guarded(__func__, [&] { init(read_source(source), required("a", a)); });
}

kl_status kl_sparse_convert(const kl_sparse_source* source, const kl_sparse* a) {
  return guarded(__func__, [&] { convert(read_source(source), a); });
}

kl_status kl_sparse_expand(const kl_sparse* a, const kl_tensor* dense) {
  return guarded(__func__, [&] { expand(a, read_matrices("dense", dense)); });
}

kl_status kl_sparse_transpose(const kl_sparse* a, const kl_sparse* transposed, const kl_tensor* order) {
  return guarded(__func__, [&] {
    transpose(read_sparse(KL_SPARSE_NAMES("a"), a), read_sparse(KL_SPARSE_NAMES("transposed"), transposed), order);
  });
}
