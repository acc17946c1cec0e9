// Operands for the sparse operations, and their results in float64.
#pragma once

#include <functional>

#include "core/check/random.hpp"
#include "core/client/sparse.hpp"

namespace kernlet::check {

// In row-major order. Integers of up to 53 bits are exact.
using Numbers = std::vector<double>;

Numbers numbers_of(const HostArray& array);
HostArray array_of(int32_t dtype, const Shape& shape, const Numbers& numbers);

// Integers from all of their range, or else normal.
HostArray random_array(Random& random, int32_t dtype, const Shape& shape);

// Where a matrix of vectors has its entries.
struct Entries {
  int64_t rows;
  int64_t columns;
  int32_t vector_length;
  std::vector<int64_t> offsets = {0};
  std::vector<int64_t> indices = {};

  [[nodiscard]] int64_t count() const { return std::ssize(indices); }
  [[nodiscard]] int64_t bands() const { return std::ssize(offsets) - 1; }

  // In host memory.
  [[nodiscard]] kl_sparse with(const kl_tensor& values) const {
    return {sizeof(kl_sparse),
            0,
            KL_SPARSE_VECTORS,
            vector_length,
            rows,
            columns,
            host_tensor(offsets.data(), KL_I64, {bands() + 1}),
            host_tensor(indices.data(), KL_I64, {count()}),
            values,
            {}};
  }

  // `visit` gets the place of each value in a matrix's values, its row and its column.
  template <class Visit>
  void for_each_value(const Visit& visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t entry = offsets[row / vector_length]; entry < offsets[row / vector_length + 1]; ++entry)
        visit(entry * vector_length + row % vector_length, row, indices[entry]);
    }
  }
};

// Each place of a band is taken with the probability that `density_of` gives for the band.
Entries random_entries(Random& random, int64_t rows, int64_t columns, int32_t vector_length,
                       const std::function<double(int64_t)>& density_of);
Entries entries_of(const kl_sparse& a);

// Each operand has the whole batch, or one matrix for all, or for scales nothing.
struct ProductNumbers {
  int64_t batches;
  int64_t length;
  Numbers a;
  Numbers b;
  Numbers row_scales = {};
  Numbers column_scales = {};
  double scale = 1;
};

struct ExactSums {
  Numbers values;
  Numbers magnitudes;  // The sums of the terms' absolute values.

  // Integers must be equal. Where a sum is not finite, it must be the same infinity, or NaN.
  void expect_close(const Numbers& got, int32_t input_dtype, int32_t output_dtype) const;
};

ExactSums exact_spmm(const Entries& entries, const ProductNumbers& operands);
ExactSums exact_sddmm(const Entries& entries, const ProductNumbers& operands);

// Of one matrix. Scores of -infinity take no part.
Numbers exact_softmax(const Entries& entries, std::span<const double> scores);

// Half a unit in the last place of a floating-point type, at this value.
double rounding_of(int32_t dtype, double value);

}  // namespace kernlet::check
