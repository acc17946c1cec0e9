// Seeded data that is the same on every platform.
#pragma once

#include "core/client/host_array.hpp"

namespace kernlet::check {

inline void repeat_into(std::span<std::byte> target, std::span<const std::byte> period) {
  for (size_t at = 0; at < target.size(); at += period.size()) {
    std::copy_n(period.data(), std::min(period.size(), target.size() - at), target.data() + at);
  }
}

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // SplitMix64.
  uint64_t next() {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
    return mixed ^ (mixed >> 31);
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(next() % static_cast<uint64_t>(limit)); }

  // Close to a standard normal: the sum of four uniform numbers.
  float normal() {
    const uint64_t bits = next();
    const uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (static_cast<float>(static_cast<int32_t>(sum)) - 131070.0F) * (1.0F / 37837.0F);
  }

  HostArray normals(int32_t dtype, const Shape& shape, float deviation = 1);

 private:
  uint64_t state_;
};

}  // namespace kernlet::check
