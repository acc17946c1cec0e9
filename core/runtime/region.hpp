// Bytes in memory, as rows of equal length at a constant distance. Such a plane may repeat along up to three more axes.
#pragma once

#include <array>
#include <cstdint>

namespace kernlet {

struct Region {
  struct Repeat {
    int64_t count = 1;
    int64_t pitch = 0;
    bool operator==(const Repeat&) const = default;
  };

  void* data = nullptr;
  int64_t row_bytes = 0;
  int64_t rows = 1;
  int64_t pitch = 0;  // From one row's start to the next. At least `row_bytes` if there are several rows.
  std::array<Repeat, 3> repeats = {};  // Innermost first.

  [[nodiscard]] int64_t planes() const { return repeats[0].count * repeats[1].count * repeats[2].count; }
  [[nodiscard]] int64_t bytes() const { return planes() * rows * row_bytes; }
  // From the first byte to past the last.
  [[nodiscard]] int64_t extent() const;
  [[nodiscard]] bool is_packed() const { return planes() == 1 && extent() == bytes(); }
  [[nodiscard]] Region plane(int64_t index) const;
  // These rows without their gaps, as one plane.
  [[nodiscard]] Region packed_at(void* place) const { return {place, row_bytes, rows * planes(), row_bytes}; }
  bool operator==(const Region&) const = default;
};

// Exact for packed regions and for columns of one matrix. Other regions that interleave count as overlapping.
bool overlap(const Region& a, const Region& b);

}  // namespace kernlet
