#include "core/cli/arrays.hpp"

#include <cstring>
#include <numeric>

namespace kernlet::cli {

HostArray converted(const kl_tensor& tensor, int32_t dtype) {
  HostArray array(dtype, extents_of(tensor));
  for (int64_t i = 0, count = array.count(); i < count; ++i) array.set(i, load_float(tensor.data, tensor.dtype, i));
  return array;
}

std::optional<int64_t> first_not_finite(const kl_tensor& tensor) {
  for (int64_t i = 0, count = element_count(tensor); i < count; ++i) {
    if (!std::isfinite(tensor.dtype == KL_F64 ? static_cast<const double*>(tensor.data)[i]
                                              : load_float(tensor.data, tensor.dtype, i)))
      return i;
  }
  return std::nullopt;
}

Shape transposed(Shape shape) {
  std::swap(shape.end()[-1], shape.end()[-2]);
  return shape;
}

void transpose_into(std::span<const std::byte> part, int64_t first, const Shape& shape, HostArray& whole) {
  constexpr int64_t kRowsAtOnce = 32;  // So that both sides stay in the cache.
  if (part.empty()) return;
  const int64_t rows = shape.end()[-2];
  const int64_t columns = shape.back();
  with_float_type(whole.dtype, [&]<class T>(T) {
    const int64_t first_row = first / columns;
    const int64_t end_row = first_row + std::ssize(part) / int64_t{sizeof(T)} / columns;
    for (int64_t row = first_row, count = 0; row < end_row; row += count) {
      count = std::min({kRowsAtOnce, end_row - row, rows - row % rows});
      std::byte* to = &whole.bytes[(row / rows * rows * columns + row % rows) * sizeof(T)];
      const std::byte* from = &part[(row - first_row) * columns * sizeof(T)];
      for (int64_t column = 0; column < columns; ++column) {
        for (int64_t i = 0; i < count; ++i) {
          std::memcpy(to + (column * rows + i) * sizeof(T), from + (i * columns + column) * sizeof(T), sizeof(T));
        }
      }
    }
  });
}

constexpr int64_t kValuesAtOnce = 1 << 21;

void for_each_decoded(kl_context* context, const kl_quantized& q,
                      const std::function<void(int64_t first, std::span<const float> values)>& visit) {
  const int64_t count = element_count(q.view);
  if (count == 0) return;
  const int64_t columns = q.view.rank == 0 ? 1 : q.view.shape[q.view.rank - 1];
  kl_quantized matrix = q;
  matrix.view = host_tensor(nullptr, q.view.dtype, {count / columns, columns});
  std::vector<int64_t> rows(std::clamp<int64_t>(kValuesAtOnce / columns, 1, count / columns));
  std::vector<float> values(rows.size() * columns);
  for (int64_t first = 0; first < count; first += std::ssize(values)) {
    const int64_t length = std::min(std::ssize(values), count - first);
    std::iota(rows.begin(), rows.end(), first / columns);
    const kl_tensor indices = host_tensor(rows.data(), KL_I64, {length / columns});
    const kl_tensor y = host_tensor(values.data(), KL_F32, {length / columns, columns});
    kl::check(kl_gather(context, &matrix, &indices, &y, nullptr, nullptr));
    visit(first, std::span(values).first(length));
  }
}

double relative_error_of(kl_context* context, const kl_quantized& q, const kl_tensor& values) {
  const int64_t count = element_count(q.view);
  const int64_t columns = q.view.rank == 0 ? 1 : q.view.shape[q.view.rank - 1];
  if (count == 0) return 0;
  kl_quantized matrix = q;
  matrix.view = host_tensor(nullptr, q.view.dtype, {count / columns, columns});
  std::vector<int64_t> rows(std::clamp<int64_t>(kValuesAtOnce / columns, 1, count / columns));
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = i * (count / columns) / std::ssize(rows);
  const HostArray decoded(KL_F32, {std::ssize(rows), columns});
  const kl_tensor indices = host_tensor(rows.data(), KL_I64, {std::ssize(rows)});
  const kl_tensor y = decoded.tensor();
  kl::check(kl_gather(context, &matrix, &indices, &y, nullptr, nullptr));
  ErrorSum error;
  with_float_type(values.dtype, [&]<class T>(T) {
    const auto* got = static_cast<const float*>(y.data);
    for (const int64_t row : rows) {
      for (const T& wanted : std::span(static_cast<const T*>(values.data) + row * columns, columns))
        error.add(*got++, wanted.widen());
    }
  });
  return error.relative();
}

double ErrorSum::relative() const { return misses_ == 0 ? 0 : std::sqrt(misses_ / squares_); }

}  // namespace kernlet::cli
