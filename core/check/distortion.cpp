#include "core/check/distortion.hpp"

#include <cmath>
#include <cstring>

#include "core/check/compare.hpp"

namespace kernlet::check {
namespace {

template <class T>
double widened(const std::byte* from) {
  T element;
  std::memcpy(&element, from, sizeof(element));
  if constexpr (std::is_same_v<T, double>) {
    return element;
  } else {
    return element.widen();
  }
}

// The rounded difference decides, unless it is the bound itself. Then what was rounded off does.
bool is_within(double a, double b, double bound) {
  const double difference = a - b;
  if (std::abs(difference) != bound) return std::abs(difference) < bound;
  const double rounded_off = std::abs(a) >= std::abs(b) ? (a - difference) - b : a - (difference + b);
  return difference > 0 ? rounded_off <= 0 : rounded_off >= 0;
}

}  // namespace

double value_at(const HostArray& array, int64_t index) {
  return array.dtype == KL_F64 ? widened<double>(&array.bytes[index * sizeof(double)]) : array.at(index);
}

void set_value(HostArray& array, int64_t index, double value) {
  if (array.dtype == KL_F64) {
    std::memcpy(&array.bytes[index * sizeof(value)], &value, sizeof(value));
  } else {
    array.set(index, static_cast<float>(value));
  }
}

Distortion::Distortion(const kl_compressed_info& info)
    : dtype_(info.view.dtype),
      bound_(info.bound),
      fill_((info.flags & KL_COMPRESS_FILL) != 0 ? info.fill : std::nan("")) {}

template <class T>
void Distortion::add_as(const std::byte* original, const std::byte* decoded, size_t count) {
  Distortion own = *this;  // Which the bytes cannot alias.
  const double inverse = 1 / std::max(bound_, std::numeric_limits<double>::min());
  for (size_t i = 0; i < count; ++i, ++own.seen_, original += sizeof(T), decoded += sizeof(T)) {
    const double before = widened<T>(original);
    const double after = widened<T>(decoded);
    const bool is_missing = !std::isfinite(before) || before == own.fill_;
    const bool is_kept = is_missing || own.bound_ == 0 ? std::memcmp(original, decoded, sizeof(T)) == 0
                                                       : is_within(before, after, own.bound_) && after != own.fill_;
    if (!is_kept)
      fail(KL_INTERNAL, "element {} was {} and came back as {}, with a bound of {}", +own.seen_, +before, +after,
           bound_);
    if (is_missing) continue;
    const double error = std::abs(before - after);
    own.largest_error_ = std::max(own.largest_error_, error);
    own.squares_ += (error * inverse) * (error * inverse);
    own.lowest_ = std::min(own.lowest_, before);
    own.highest_ = std::max(own.highest_, before);
    ++own.counted_;
  }
  *this = own;
}

void Distortion::add(std::span<const std::byte> original, std::span<const std::byte> decoded) {
  expect(original.size() == decoded.size(), "{} bytes came back as {}", original.size(), decoded.size());
  const size_t count = original.size() / element_bytes(dtype_);
  if (dtype_ == KL_F64) {
    add_as<double>(original.data(), decoded.data(), count);
  } else {
    with_float_type(dtype_, [&]<class T>(T) { add_as<T>(original.data(), decoded.data(), count); });
  }
}

std::optional<double> Distortion::psnr() const {
  if (squares_ == 0 || highest_ <= lowest_) return std::nullopt;
  const double peak = std::log10(highest_ / 2 - lowest_ / 2) + std::log10(2.0) - std::log10(bound_);
  return 20 * peak - 10 * std::log10(squares_ / static_cast<double>(counted_));
}

Distortion distortion_of(kl_context* context, std::span<const std::byte> stream, const HostArray& original) {
  Distortion distortion(describe_compressed(stream));
  distortion.add(original.bytes, decompress_on_host(context, stream).bytes);
  return distortion;
}

}  // namespace kernlet::check
