#include "core/runtime/region.hpp"

#include <utility>

#include "core/base/tensors.hpp"

namespace kernlet {
namespace {

// One plane that covers the region: a row for each step along its outermost axis.
Region outline_of(const Region& region) {
  if (region.planes() == 1) return region;
  Region inner = region;
  auto outermost = inner.repeats.rbegin();
  while (outermost->count == 1) ++outermost;
  const Region::Repeat repeat = std::exchange(*outermost, {});
  if (repeat.pitch < inner.extent()) return {region.data, region.extent()};
  return {region.data, inner.extent(), repeat.count, repeat.pitch};
}

uintptr_t start_of(const Region& region) { return reinterpret_cast<uintptr_t>(region.data); }

}  // namespace

int64_t Region::extent() const {
  if (bytes() == 0) return 0;
  int64_t extent = (rows - 1) * pitch + row_bytes;
  for (const Repeat& repeat : repeats) extent += (repeat.count - 1) * repeat.pitch;
  return extent;
}

Region Region::plane(int64_t index) const {
  Region one{data, row_bytes, rows, pitch};
  for (const Repeat& repeat : repeats) {
    if (index == 0) break;
    one.data = advance(one.data, index % repeat.count * repeat.pitch);
    index /= repeat.count;
  }
  return one;
}

bool overlap(const Region& a, const Region& b) {
  if (a.bytes() == 0 || b.bytes() == 0) return false;
  const Region low = outline_of(start_of(a) <= start_of(b) ? a : b);
  const Region high = outline_of(start_of(a) <= start_of(b) ? b : a);
  const uint64_t distance = start_of(high) - start_of(low);
  if (distance >= static_cast<uint64_t>(low.extent())) return false;
  if (low.is_packed() || (!high.is_packed() && high.pitch != low.pitch)) return true;
  const int64_t column = static_cast<int64_t>(distance) % low.pitch;
  return column < low.row_bytes || column + (high.is_packed() ? high.bytes() : high.row_bytes) > low.pitch;
}

}  // namespace kernlet
