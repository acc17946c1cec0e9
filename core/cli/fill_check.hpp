// Finds out whether --fill has missed the value that marks missing data, which would then set a relative bound.
#pragma once

#include <set>

#include "core/client/host_array.hpp"

namespace kernlet::cli {

class FillCheck {
 public:
  FillCheck(double fill, int32_t dtype);

  void add(std::span<const std::byte> values);
  // If no value was the fill value: refuses the input if a few values lie far from all others, and else warns.
  void finish(const std::string& input) const;

 private:
  int32_t dtype_;
  double given_;
  double rounded_;
  bool is_matched_ = false;
  std::set<double> lowest_;  // A few distinct finite values from each end.
  std::set<double> highest_;
};

}  // namespace kernlet::cli
