// How far decoded values are from the original ones, and whether that keeps the compressor's promise.
#pragma once

#include <limits>

#include "core/client/compression.hpp"

namespace kernlet::check {

// For f64 too.
double value_at(const HostArray& array, int64_t index);
void set_value(HostArray& array, int64_t index, double value);

class Distortion {
 public:
  explicit Distortion(const kl_compressed_info& info);

  // The next values. Throws if one is off by more than the bound, exactly, or is missing data and has changed at all.
  void add(std::span<const std::byte> original, std::span<const std::byte> decoded);

  [[nodiscard]] double bound() const { return bound_; }
  [[nodiscard]] double largest_error() const { return largest_error_; }
  // In decibels, with the range as the peak. Nothing unless there is both an error and a range.
  [[nodiscard]] std::optional<double> psnr() const;

 private:
  template <class T>
  void add_as(const std::byte* original, const std::byte* decoded, size_t count);

  int32_t dtype_;
  double bound_;
  double fill_;
  int64_t seen_ = 0;
  int64_t counted_ = 0;
  double largest_error_ = 0;
  double squares_ = 0;  // Of the errors, as shares of the bound.
  double lowest_ = std::numeric_limits<double>::infinity();
  double highest_ = -lowest_;
};

// Decodes the stream on the context, and holds it to its own bound.
Distortion distortion_of(kl_context* context, std::span<const std::byte> stream, const HostArray& original);

}  // namespace kernlet::check
