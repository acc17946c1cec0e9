#include "core/check/sparse_data.hpp"

#include <cmath>
#include <cstring>

#include "core/check/compare.hpp"
#include "core/formats/selection.hpp"
#include "core/formats/sparse/elements.hpp"

namespace kernlet::check {
namespace {

// Rows of 4-bit values end on a byte.
int64_t nibble_of(const Shape& shape, int64_t index) { return index + index / shape.back() * (shape.back() % 2); }

// The part of an operand for one matrix of the batch.
const double* part_of(const Numbers& operand, int64_t batch, int64_t each) {
  return operand.data() + (std::ssize(operand) > each ? batch * each : 0);
}

double factor_of(const ProductNumbers& p, int64_t batch, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return p.scale * (p.row_scales.empty() ? 1 : part_of(p.row_scales, batch, rows)[row]) *
         (p.column_scales.empty() ? 1 : part_of(p.column_scales, batch, columns)[column]);
}

void add_term(ExactSums& sums, int64_t at, double term) {
  sums.values[at] += term;
  sums.magnitudes[at] += std::abs(term);
}

}  // namespace

Numbers numbers_of(const HostArray& array) {
  Numbers numbers(array.count());
  const auto* bytes = reinterpret_cast<const u8*>(array.bytes.data());
  const int bits = sparse::bits_in(array.dtype);
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (!sparse::is_integer(array.dtype)) {
      numbers[i] = array.dtype == KL_BOOL ? bytes[i]
                   : bits == 64           ? sparse::load_operand<double>(bytes, array.dtype, i)
                                          : array.at(i);
    } else if (bits > 16) {
      const int64_t integer = load_index(bytes, bits == 64, i);
      numbers[i] = sparse::is_signed(array.dtype)
                       ? static_cast<double>(integer)
                       : static_cast<double>(static_cast<uint64_t>(integer) << (64 - bits) >> (64 - bits));
    } else {
      numbers[i] = sparse::load_integer(bytes, array.dtype, bits == 4 ? nibble_of(array.shape, i) : i);
    }
  }
  return numbers;
}

HostArray array_of(int32_t dtype, const Shape& shape, const Numbers& numbers) {
  HostArray array(dtype, shape);
  const int64_t size = element_bytes(dtype);
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (dtype == KL_F64) {
      std::memcpy(&array.bytes[i * size], &numbers[i], size);
    } else if (is_float_dtype(dtype)) {
      array.set(i, static_cast<float>(numbers[i]));
    } else if (const auto integer = static_cast<int64_t>(numbers[i]); size > 0) {
      std::memcpy(&array.bytes[i * size], &integer, size);
    } else {
      array.bytes[nibble_of(shape, i) / 2] |= static_cast<std::byte>((integer & 15) << nibble_of(shape, i) % 2 * 4);
    }
  }
  return array;
}

HostArray random_array(Random& random, int32_t dtype, const Shape& shape) {
  if (is_float_dtype(dtype)) return random.normals(dtype, shape);
  if (dtype == KL_F64) {
    Numbers numbers(element_count(shape));
    for (double& number : numbers) number = random.normal() / 0.9;
    return array_of(dtype, shape, numbers);
  }
  HostArray array(dtype, shape);
  for (size_t at = 0; at < array.bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t bits = random.next();
    std::memcpy(&array.bytes[at], &bits, std::min(sizeof(bits), array.bytes.size() - at));
  }
  return array;
}

Entries random_entries(Random& random, int64_t rows, int64_t columns, int32_t vector_length,
                       const std::function<double(int64_t)>& density_of) {
  constexpr int64_t kDraws = 1 << 30;
  Entries entries{rows, columns, vector_length};
  while (entries.bands() * vector_length < rows) {
    const auto threshold = static_cast<int64_t>(density_of(entries.bands()) * kDraws);
    for (int64_t column = 0; column < columns; ++column) {
      if (random.below(kDraws) < threshold) entries.indices.push_back(column);
    }
    entries.offsets.push_back(entries.count());
  }
  return entries;
}

Entries entries_of(const kl_sparse& a) {
  const auto all_of = [](const kl_tensor& tensor) {
    std::vector<int64_t> all(element_count(tensor));
    for (int64_t i = 0; i < std::ssize(all); ++i) all[i] = load_index(tensor.data, tensor.dtype == KL_I64, i);
    return all;
  };
  return {a.rows, a.columns, a.vector_length, all_of(a.offsets), all_of(a.indices)};
}

double rounding_of(int32_t dtype, double value) {
  if (dtype == KL_F16) return 0x1p-11 * std::abs(value) + 0x1p-25;
  return (dtype == KL_BF16 ? 0x1p-8 : dtype == KL_F32 ? 0x1p-24 : 0) * std::abs(value);
}

void ExactSums::expect_close(const Numbers& got, int32_t input_dtype, int32_t output_dtype) const {
  expect(got.size() == values.size(), "there are {} sums; expected {}", got.size(), values.size());
  const double of_terms = sparse::is_integer(output_dtype)  ? 0
                          : sparse::is_integer(input_dtype) ? 3e-7
                          : input_dtype == KL_F64           ? 1e-14
                                                            : 4e-6;
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == values[i] || (std::isnan(got[i]) && std::isnan(values[i]))) continue;
    const double allowed = of_terms * magnitudes[i] + rounding_of(output_dtype, values[i]);
    expect(std::isfinite(values[i]) && std::abs(got[i] - values[i]) <= allowed,
           "sum {} is {}; expected {} within {:.3g}", i, got[i], values[i], allowed);
  }
}

ExactSums exact_spmm(const Entries& entries, const ProductNumbers& operands) {
  const int64_t length = operands.length;
  const Numbers zeros(operands.batches * entries.rows * length);
  ExactSums sums{zeros, zeros};
  for (int64_t batch = 0; batch < operands.batches; ++batch) {
    const double* a = part_of(operands.a, batch, entries.count() * entries.vector_length);
    const double* b = part_of(operands.b, batch, entries.columns * length);
    entries.for_each_value([&](int64_t place, int64_t row, int64_t column) {
      for (int64_t n = 0; n < length; ++n) {
        add_term(sums, (batch * entries.rows + row) * length + n,
                 a[place] * b[column * length + n] * factor_of(operands, batch, row, entries.rows, n, length));
      }
    });
  }
  return sums;
}

ExactSums exact_sddmm(const Entries& entries, const ProductNumbers& operands) {
  const int64_t length = operands.length;
  const int64_t each = entries.count() * entries.vector_length;
  const Numbers zeros(operands.batches * each);
  ExactSums sums{zeros, zeros};
  for (int64_t batch = 0; batch < operands.batches; ++batch) {
    const double* a = part_of(operands.a, batch, entries.rows * length);
    const double* b = part_of(operands.b, batch, entries.columns * length);
    entries.for_each_value([&](int64_t place, int64_t row, int64_t column) {
      const double factor = factor_of(operands, batch, row, entries.rows, column, entries.columns);
      for (int64_t k = 0; k < length; ++k)
        add_term(sums, batch * each + place, a[row * length + k] * b[column * length + k] * factor);
    });
  }
  return sums;
}

Numbers exact_softmax(const Entries& entries, std::span<const double> scores) {
  Numbers largest(entries.rows, -HUGE_VAL);
  Numbers sums(entries.rows);
  Numbers weights(scores.size());
  entries.for_each_value(
      [&](int64_t place, int64_t row, int64_t) { largest[row] = std::max(largest[row], scores[place]); });
  entries.for_each_value([&](int64_t place, int64_t row, int64_t) {
    if (scores[place] != -HUGE_VAL) sums[row] += weights[place] = std::exp(scores[place] - largest[row]);
  });
  entries.for_each_value([&](int64_t place, int64_t row, int64_t) {
    if (scores[place] != -HUGE_VAL) weights[place] /= sums[row];
  });
  return weights;
}

}  // namespace kernlet::check
