#include "core/cli/fill_check.hpp"

#include <cmath>

#include "core/check/sparse_data.hpp"
#include "core/cli/output.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::cli {
namespace {

// A field may have several markers, but fewer than this on either side.
constexpr size_t kExtremesKept = 5;
// How many times wider the extremes may make the range before they are taken for markers.
constexpr double kMostWidening = 3;

}  // namespace

FillCheck::FillCheck(double fill, int32_t dtype)
    : dtype_(dtype), given_(fill), rounded_(check::numbers_of(check::array_of(dtype, {1}, {fill}))[0]) {}

void FillCheck::add(std::span<const std::byte> values) {
  if (is_matched_) return;
  HostArray array(dtype_, {std::ssize(values) / element_bytes(dtype_)});
  std::ranges::copy(values, array.bytes.begin());
  for (const double value : check::numbers_of(array)) {
    is_matched_ = value == rounded_ || (std::isnan(value) && std::isnan(rounded_));
    if (is_matched_) return;
    if (!std::isfinite(value)) continue;
    if (lowest_.size() < kExtremesKept || value < *lowest_.rbegin()) lowest_.insert(value);
    if (highest_.size() < kExtremesKept || value > *highest_.begin()) highest_.insert(value);
    if (lowest_.size() > kExtremesKept) lowest_.erase(*lowest_.rbegin());
    if (highest_.size() > kExtremesKept) highest_.erase(highest_.begin());
  }
}

void FillCheck::finish(const std::string& input) const {
  if (is_matched_ || lowest_.empty()) return;
  const double lowest = *lowest_.begin();
  const double highest = *highest_.rbegin();
  const double inner_low = *lowest_.rbegin();
  const double inner_high = *highest_.begin();
  if (lowest == highest || highest - lowest <= kMostWidening * (inner_high - inner_low)) {
    tell(formatted("warning: {}: no value is the fill value {}", input, given_));
    return;
  }
  files::refuse_path(input,
                     "no value is the fill value {}, and its extremes would set the bound; if {} marks missing "
                     "data, pass it to --fill, and if none is missing, leave --fill out",
                     given_, std::abs(lowest) > std::abs(highest) ? lowest : highest);
}

}  // namespace kernlet::cli
