// What counts as a right answer. Each `expect` throws, saying where it is wrong.
#pragma once

#include "core/client/quantized.hpp"

namespace kernlet::check {

template <class... Args>
void expect(bool holds, fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  if (!holds) throw Error(KL_INTERNAL, format_arguments(pattern, fmt::make_format_args(arguments...)));
}

void expect_same_bytes(const std::string& what, std::span<const std::byte> got, std::span<const std::byte> wanted);
// Bit for bit, but any NaN is as good as another.
void expect_same_values(const HostArray& got, const HostArray& wanted);
void expect_same_parts(const HostQuantized& got, const HostQuantized& wanted);

// |got - wanted| / |wanted|, in the Frobenius norm.
double relative_error(const kl_tensor& got, const kl_tensor& wanted);
double relative_error(const std::vector<double>& got, const std::vector<double>& wanted);

// The relative error that a product with inputs of this type may have.
double error_limit(int32_t dtype);

// x times the decoded weights transposed, plus the bias, in float64.
class ExactProduct {
 public:
  ExactProduct(const HostArray& x, const HostArray& weights, const HostArray* bias);

  // With no tokens yet. The terms may be rounded as `input_dtype` would round them.
  // If `are_alike`, many terms of a sum share their rounding, so an element's errors may add up in full.
  explicit ExactProduct(int32_t input_dtype = KL_F32, int64_t rows = 0, bool are_alike = false)
      : input_dtype_(input_dtype), rows_(rows), are_alike_(are_alike) {}

  void append(const HostArray& x, const HostArray& weights, const HostArray* bias);
  // One more term for each output.
  void add(const HostArray& terms);

  // As a whole, within the error that docs/api.md promises. Also element by element: that allowance scales with the
  // size of the terms, so that cancellation does not shrink it.
  void expect_close(const HostArray& y) const;

  [[nodiscard]] double relative_error(const HostArray& y) const;

 private:
  int32_t input_dtype_;
  int64_t rows_;
  bool are_alike_ = false;
  std::vector<double> values_;
  std::vector<double> term_norms_;
};

}  // namespace kernlet::check
