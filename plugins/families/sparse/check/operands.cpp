#include "plugins/families/sparse/check/operands.hpp"

#include "core/formats/sparse/elements.hpp"

#include <cmath>

namespace kernlet::check {
namespace {

Shape exchanged_if(bool exchanges, Shape shape) {
  if (exchanges) std::swap(shape.back(), shape[shape.size() - 2]);
  return shape;
}

Numbers transposed_if(bool transposes, const Numbers& numbers, const Shape& shape) {
  if (!transposes) return numbers;
  const int64_t columns = shape.back();
  const int64_t rows = shape[shape.size() - 2];
  Numbers result(numbers.size());
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    result[i / (rows * columns) * rows * columns + i % columns * rows + i / columns % rows] = numbers[i];
  return result;
}

int32_t unit_of(int32_t dtype) { return element_bytes(dtype) == 0 ? KL_U8 : dtype; }

Shape lines_of(int32_t dtype, const Shape& stored) {
  return {element_count(std::span(stored).first(stored.size() - 1)),
          sparse::bytes_for(dtype, stored.back()) / element_bytes(unit_of(dtype))};
}

HostArray index_array(int32_t dtype, const std::vector<int64_t>& indices) {
  return array_of(dtype, {std::ssize(indices)}, {indices.begin(), indices.end()});
}

}  // namespace

GuardedNumbers::GuardedNumbers(const Session& session, Place place, int32_t dtype, const Shape& shape, Storage storage)
    : by_columns_(storage.by_columns),
      stored_(exchanged_if(by_columns_, shape)),
      lines_(session, place, unit_of(dtype), lines_of(dtype, stored_), storage.gap) {
  if (dtype == 0) return;
  tensor_ = host_tensor(lines_.tensor()->data, dtype, shape);
  tensor_.device = lines_.tensor()->device;
  tensor_.device_id = lines_.tensor()->device_id;
  if (!by_columns_ && storage.gap == 0) return;
  const int last = tensor_.rank - 1;
  tensor_.strided = 1;
  tensor_.strides[last] = 1;
  tensor_.strides[last - 1] = (lines_.tensor()->shape[1] + storage.gap) * (element_bytes(dtype) == 0 ? 2 : 1);
  for (int axis = last - 2; axis >= 0; --axis) tensor_.strides[axis] = tensor_.strides[axis + 1] * stored_[axis + 1];
  if (by_columns_) std::swap(tensor_.strides[last], tensor_.strides[last - 1]);
}

GuardedNumbers::GuardedNumbers(const Session& session, Place place, int32_t dtype, const Shape& shape,
                               const Numbers& numbers, Storage storage)
    : GuardedNumbers(session, place, dtype, shape, storage) {
  if (dtype != 0) lines_.write(array_of(dtype, stored_, transposed_if(by_columns_, numbers, shape)));
}

Numbers GuardedNumbers::take() const {
  HostArray lines = lines_.read();
  const Numbers numbers = numbers_of(lines);
  std::ranges::fill(lines.bytes, std::byte{0xFF});
  lines_.write(lines);
  return transposed_if(by_columns_, numbers, stored_);
}

GuardedEntries::GuardedEntries(const Session& session, Place place, const Entries& entries, int32_t index_dtype)
    : offsets_(session, place, index_array(index_dtype, entries.offsets)),
      indices_(session, place, index_array(index_dtype, entries.indices)),
      pattern_(entries.with({})) {
  pattern_.offsets = *offsets_.tensor();
  pattern_.indices = *indices_.tensor();
}

kl_sparse GuardedEntries::with(const kl_tensor& values, const kl_tensor& scales) const {
  kl_sparse a = pattern_;
  a.values = values;
  a.scales = scales;
  return a;
}

Entries uneven_entries(Random& random, int64_t rows, int64_t columns, int32_t vector_length, double density) {
  return random_entries(random, rows, columns, vector_length, [&](int64_t band) {
    return band % 5 == 1 ? 0 : band % 7 == 2 ? 3 * density : density;
  });
}

Numbers random_scales(Random& random, int64_t count, double size) {
  Numbers scales(count);
  for (double& scale : scales) scale = static_cast<float>(size * static_cast<double>(500 + random.below(1000)) / 1000);
  return scales;
}

void expect_poisoned(const Numbers& values, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; ++i)
    expect(std::isnan(values[i]) || values[i] == INT32_MIN, "output {} is {}, and not poisoned", i, values[i]);
}

void expect_faults_reported(const Session& session, const Entries& sound, int32_t index_dtype,
                            const GuardedNumbers& output, bool has_entries,
                            const std::function<kl_status(const Entries&, const kl_call&)>& call) {
  const auto expect_with = [&](std::vector<int64_t> Entries::* array, int64_t at, int64_t value, int32_t cause) {
    Entries faulty = sound;
    (faulty.*array)[at] = value;
    output.zero();
    expect_report(session, cause, at, [&](const kl_call& settings) { return call(faulty, settings); });

    const Numbers values = output.take();
    const int64_t length = sound.vector_length;
    const bool is_index = cause == KL_CAUSE_BAD_INDEX;
    const int64_t band = (is_index ? std::ranges::upper_bound(sound.offsets, at) - sound.offsets.begin() : at) - 1;
    if (!has_entries) {
      const int64_t row = std::max<int64_t>(band, 0) * length;
      const int64_t columns = std::ssize(values) / sound.rows;
      expect_poisoned(values, row * columns, std::min(row + length, sound.rows) * columns);
    } else if (is_index) {
      expect_poisoned(values, at * length, (at + 1) * length);
    } else if (at == 0 || value > sound.offsets[at] || at == sound.bands()) {  // No sound band has these entries.
      const int64_t own = std::max<int64_t>(band, 0);
      expect_poisoned(values, sound.offsets[own] * length, sound.offsets[own + 1] * length);
    }
  };
  const int64_t far = index_dtype == KL_I64 ? int64_t{1} << 32 : INT32_MAX;
  const int64_t last = sound.bands();
  expect_with(&Entries::indices, sound.count() - 1, sound.columns, KL_CAUSE_BAD_INDEX);
  expect_with(&Entries::indices, sound.count() / 2, -1, KL_CAUSE_BAD_INDEX);
  expect_with(&Entries::indices, 0, far, KL_CAUSE_BAD_INDEX);
  expect_with(&Entries::offsets, 0, 1, KL_CAUSE_BAD_OFFSETS);
  expect_with(&Entries::offsets, 3, sound.offsets[2] - 1, KL_CAUSE_BAD_OFFSETS);
  expect_with(&Entries::offsets, 2, -far, KL_CAUSE_BAD_OFFSETS);
  expect_with(&Entries::offsets, last - 1, far, KL_CAUSE_BAD_OFFSETS);
  expect_with(&Entries::offsets, last, sound.count() - 1, KL_CAUSE_BAD_OFFSETS);
  expect_with(&Entries::offsets, last, sound.count() + 1, KL_CAUSE_BAD_OFFSETS);
}

}  // namespace kernlet::check
