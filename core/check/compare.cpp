#include "core/check/compare.hpp"

#include <cmath>
#include <cstring>

namespace kernlet::check {
namespace {

struct Precision {
  double
      terms;  // Of the terms' root sum of squares: about six standard deviations of rounding level, scale and weight.
  double rounding;  // Of the result, when it is stored.
  double smallest;
  double overall;  // In the Frobenius norm.
};

Precision precision_of(int32_t dtype) {
  if (dtype == KL_BF16) return {1.8e-2, 0x1p-8, 0, 6e-3};
  if (dtype == KL_F16) return {2.3e-3, 0x1p-11, 0x1p-25, 1e-3};
  return {1e-5, 0x1p-24, 0, 1e-5};
}

template <class Got, class Wanted>
double frobenius_error(int64_t count, const Got& got, const Wanted& wanted) {
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double exact = wanted(i);
    error += (got(i) - exact) * (got(i) - exact);
    size += exact * exact;
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

struct Sums {
  double terms = 0;
  double squares = 0;
  double magnitudes = 0;

  void add(double term) {
    terms += term;
    squares += term * term;
    magnitudes += std::abs(term);
  }
};

// Even and odd terms are summed apart, so that one addition need not wait for the one before.
Sums sum_terms(std::span<const double> input, const float* weights, double bias) {
  Sums even;
  Sums odd;
  even.add(bias);
  const double* const x = input.data();
  size_t k = 0;
  for (; k + 1 < input.size(); k += 2) {
    even.add(x[k] * weights[k]);
    odd.add(x[k + 1] * weights[k + 1]);
  }
  if (k < input.size()) even.add(x[k] * weights[k]);
  return {even.terms + odd.terms, even.squares + odd.squares, even.magnitudes + odd.magnitudes};
}

}  // namespace

void expect_same_bytes(const std::string& what, std::span<const std::byte> got, std::span<const std::byte> wanted) {
  expect(got.size() == wanted.size(), "{} has {} bytes; expected {}", what, got.size(), wanted.size());
  if (got.empty() || std::memcmp(got.data(), wanted.data(), got.size()) == 0) return;
  const auto [ours, theirs] = std::ranges::mismatch(got, wanted);
  fail(KL_INTERNAL, "byte {} of {} is {:#04x}; expected {:#04x}", ours - got.begin(), what, std::to_integer<int>(*ours),
       std::to_integer<int>(*theirs));
}

void expect_same_values(const HostArray& got, const HostArray& wanted) {
  expect(got.dtype == wanted.dtype && got.count() == wanted.count(), "there are {} values of {}; expected {} of {}",
         got.count(), dtype_name(got.dtype), wanted.count(), dtype_name(wanted.dtype));
  if (got.bytes.empty() || std::memcmp(got.bytes.data(), wanted.bytes.data(), got.bytes.size()) == 0) return;
  for (int64_t i = 0, count = got.count(); i < count; ++i) {
    if (bits_of(got.at(i)) == bits_of(wanted.at(i)) || (std::isnan(got.at(i)) && std::isnan(wanted.at(i)))) continue;
    fail(KL_INTERNAL, "value {} is {}; expected {}", i, got.at(i), wanted.at(i));
  }
}

void expect_same_parts(const HostQuantized& got, const HostQuantized& wanted) {
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    expect_same_bytes(formatted("part {}", role), got.parts[role], wanted.parts[role]);
  }
}

double relative_error(const kl_tensor& got, const kl_tensor& wanted) {
  return frobenius_error(
      element_count(got), [&](int64_t i) { return load_float(got.data, got.dtype, i); },
      [&](int64_t i) { return load_float(wanted.data, wanted.dtype, i); });
}

double relative_error(const std::vector<double>& got, const std::vector<double>& wanted) {
  return frobenius_error(std::ssize(got), [&](int64_t i) { return got[i]; }, [&](int64_t i) { return wanted[i]; });
}

ExactProduct::ExactProduct(const HostArray& x, const HostArray& weights, const HostArray* bias)
    : input_dtype_(x.dtype), rows_(weights.shape[0]) {
  append(x, weights, bias);
}

void ExactProduct::add(const HostArray& terms) {
  for (int64_t i = 0; i < terms.count(); ++i) {
    values_[i] += terms.at(i);
    term_norms_[i] = std::hypot(term_norms_[i], terms.at(i));
  }
}

void ExactProduct::append(const HostArray& x, const HostArray& weights, const HostArray* bias) {
  const int64_t columns = weights.shape[1];
  std::vector<float> widened;
  for (int64_t i = 0, count = weights.dtype == KL_F32 ? 0 : weights.count(); i < count; ++i) {
    widened.push_back(weights.at(i));
  }
  const float* const matrix = widened.empty() ? reinterpret_cast<const float*>(weights.bytes.data()) : widened.data();
  std::vector<double> input(columns);
  for (int64_t token = 0; token < x.shape[0]; ++token) {
    for (int64_t k = 0; k < columns; ++k) input[k] = x.at(token * columns + k);
    for (int64_t row = 0; row < rows_; ++row) {
      const auto [sum, squares, magnitudes] =
          sum_terms(input, matrix + row * columns, bias != nullptr ? bias->at(row) : 0);
      values_.push_back(sum);
      term_norms_.push_back(are_alike_ ? magnitudes : std::sqrt(squares));
    }
  }
}

double error_limit(int32_t dtype) { return precision_of(dtype).overall; }

void ExactProduct::expect_close(const HostArray& y) const {
  expect(y.count() == std::ssize(values_), "y has {} values; expected {}", y.count(), values_.size());
  const Precision output = precision_of(y.dtype);
  for (int64_t i = 0; i < std::ssize(values_); ++i) {
    const double allowed =
        precision_of(input_dtype_).terms * term_norms_[i] + output.rounding * std::abs(values_[i]) + output.smallest;
    expect(std::abs(y.at(i) - values_[i]) <= allowed, "y[{}, {}] is {}; expected {} within {:.3g}", i / rows_,
           i % rows_, y.at(i), values_[i], allowed);
  }
  constexpr int64_t kEnoughToAverage = 32;
  const double allowed = std::max(output.overall, precision_of(input_dtype_).overall);
  const double error = y.count() < kEnoughToAverage ? 0 : relative_error(y);
  expect(error <= allowed, "the relative error is {:.3g}; expected at most {}", error, allowed);
}

double ExactProduct::relative_error(const HostArray& y) const {
  return frobenius_error(
      std::ssize(values_), [&](int64_t i) { return y.at(i); }, [&](int64_t i) { return values_[i]; });
}

}  // namespace kernlet::check
