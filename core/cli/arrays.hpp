// Changes of type and order on the way from and to files.
#pragma once

#include <cmath>
#include <functional>
#include <optional>

#include "core/client/host_array.hpp"

namespace kernlet::cli {

HostArray converted(const kl_tensor& tensor, int32_t dtype);
std::optional<int64_t> first_not_finite(const kl_tensor& tensor);

// The shape with its last two axes exchanged.
Shape transposed(Shape shape);
// Copies a tensor of `shape`, or the part of it from element `first` on, to its place in the transposed form.
void transpose_into(std::span<const std::byte> part, int64_t first, const Shape& shape, HostArray& whole);

// Decodes a few megabytes of whole rows at a time. `first` counts values.
void for_each_decoded(kl_context* context, const kl_quantized& q,
                      const std::function<void(int64_t first, std::span<const float> values)>& visit);

// That of q from the values that it encodes. Past a few million values it is measured on evenly spaced rows.
double relative_error_of(kl_context* context, const kl_quantized& q, const kl_tensor& values);

// The relative error in the Frobenius norm, over the values that are finite in both.
class ErrorSum {
 public:
  void add(double got, double wanted) {
    const double miss = got - wanted;
    if (!std::isfinite(miss)) return;
    misses_ += miss * miss;
    squares_ += wanted * wanted;
  }
  [[nodiscard]] double relative() const;

 private:
  double misses_ = 0;
  double squares_ = 0;
};

}  // namespace kernlet::cli
