// Bytes in memory, as rows of equal length at a constant distance.
#pragma once

#include <cstdint>

namespace kernlet {

struct Region {
  void* data = nullptr;
  int64_t row_bytes = 0;
  int64_t rows = 1;
  int64_t pitch = 0;  // From one row's start to the next. At least `row_bytes` if there are several rows.

  [[nodiscard]] int64_t bytes() const { return rows * row_bytes; }
  [[nodiscard]] int64_t extent() const { return bytes() == 0 ? 0 : (rows - 1) * pitch + row_bytes; }
  [[nodiscard]] bool is_packed() const { return extent() == bytes(); }
  [[nodiscard]] Region packed_at(void* place) const { return {place, row_bytes, rows, row_bytes}; }
  bool operator==(const Region&) const = default;
};

// Exact for packed regions and for columns of one matrix. Other regions that interleave count as overlapping.
inline bool overlap(const Region& a, const Region& b) {
  const auto start = [](const Region& region) { return reinterpret_cast<uintptr_t>(region.data); };
  const Region& low = start(a) <= start(b) ? a : b;
  const Region& high = start(a) <= start(b) ? b : a;
  const uint64_t distance = start(high) - start(low);
  if (high.bytes() == 0 || distance >= static_cast<uint64_t>(low.extent())) return false;
  if (low.is_packed() || (!high.is_packed() && high.pitch != low.pitch)) return true;
  const int64_t column = static_cast<int64_t>(distance) % low.pitch;
  return column < low.row_bytes || column + (high.is_packed() ? high.bytes() : high.row_bytes) > low.pitch;
}

}  // namespace kernlet
