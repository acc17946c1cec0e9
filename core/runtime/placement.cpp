#include "core/runtime/placement.hpp"

#include <algorithm>

#include "core/base/error.hpp"

namespace kernlet {
namespace {

using Kind = Placement::Kind;

enum class Misplaced : uint8_t { kNo, kOnDevice, kOnHost, kOnOtherDevice, kTooSmall };

Misplaced judge(const Placement& place, bool is_on_host, int64_t extent, Device& device, void* stream) {
  if (is_on_host) {
    if (place.kind == Kind::kDevice) return Misplaced::kOnDevice;
  } else if (place.kind == Kind::kHost || (place.kind == Kind::kUnknown && !device.is_capturing(stream))) {
    // While a graph is captured, the driver may not know the addresses that the graph will allocate.
    return Misplaced::kOnHost;
  } else if (place.kind == Kind::kDevice && place.device_id != device.id()) {
    return Misplaced::kOnOtherDevice;
  }
  return place.bytes_left > 0 && place.bytes_left < extent ? Misplaced::kTooSmall : Misplaced::kNo;
}

void check_place(const Buffer& buffer, const Operand& operand, int part, Device& device, void* stream) {
  void* data = buffer.region.data;
  const auto name = [&] { return operand.buffer_name(part); };
  if (data == nullptr) fail(KL_INVALID, "{} has a NULL pointer; expected {} bytes", name(), buffer.extent);
  const Placement place = device.locate(data);
  const bool is_on_host = operand.may_be_pinned ? place.kind == Kind::kHost : buffer.is_on_host;
  switch (judge(place, is_on_host, buffer.extent, device, stream)) {
    case Misplaced::kNo: return;
    case Misplaced::kOnDevice:
      fail(KL_INVALID, "{} is marked as host memory, but {} is on GPU {}", name(), data, place.device_id);
    case Misplaced::kOnHost:
      fail(KL_INVALID, "{} must be in the memory of GPU {}, but {} is host memory, or was freed", name(), device.id(),
           data);
    case Misplaced::kOnOtherDevice:
      fail(KL_INVALID, "{} is in the memory of GPU {}, but the context is on GPU {}", name(), place.device_id,
           device.id());
    case Misplaced::kTooSmall:
      fail(KL_INVALID, "{} is too small: it needs {} bytes, and its allocation ends after {}", name(), buffer.extent,
           place.bytes_left);
  }
}

bool works_in_place(const Buffer& written, const Buffer& other) {
  return other.index >= 0 && other.index < 32 && (written.in_place >> other.index & 1) != 0 &&
         written.region == other.region;
}

// A call may have thousands of arrays, so only those whose extents meet are compared.
std::pair<const Buffer*, const Buffer*> find_overlap(std::span<const Buffer*> buffers) {
  const auto start = [](const Buffer* buffer) { return reinterpret_cast<uintptr_t>(buffer->region.data); };
  if (!std::ranges::is_sorted(buffers, {}, start)) std::ranges::sort(buffers, {}, start);
  for (auto low = buffers.begin(); low != buffers.end(); ++low) {
    const Buffer& a = **low;
    for (auto high = low + 1; high != buffers.end() && start(*high) < start(&a) + a.extent; ++high) {
      const Buffer& b = **high;
      if ((a.is_written || b.is_written) && overlap(a.region, b.region) && !works_in_place(a, b) &&
          !works_in_place(b, a))
        return std::minmax(&a, &b);
    }
  }
  return {};
}

}  // namespace

Buffer::Buffer(const Operand& operand, int part)
    : region(operand.buffer(part)),
      extent(region.extent()),
      index(operand.index),
      in_place(operand.in_place),
      is_on_host(operand.value.view.device == KL_CPU),
      is_written(operand.access != Access::kRead) {}

void check_devices(const Operands& operands, const Device& device) {
  for (const Operand& operand : operands) {
    const kl_tensor& view = operand.value.view;
    if (view.dtype == 0 || view.device == KL_CPU) continue;
    if (device.type() == KL_CPU) {
      fail(KL_INVALID, "{} is marked as GPU memory, but the context is on the CPU; use a cuda context", operand.name);
    }
    if (view.device_id != device.id()) {
      fail(KL_INVALID, "{} is marked as on GPU {}, but the context is on GPU {}", operand.name, view.device_id,
           device.id());
    }
  }
}

void check_memory(const Operands& operands, Device& device, void* stream) {
  std::vector<Buffer> buffers;
  buffers.reserve(KL_MAX_PARTS);
  for_each_buffer(operands, [&](const Operand& operand, int part) {
    check_place(buffers.emplace_back(operand, part), operand, part, device, stream);
  });
  std::vector<const Buffer*> sorted(buffers.size());
  std::ranges::transform(buffers, sorted.begin(), [](const Buffer& buffer) { return &buffer; });
  const auto [earlier, later] = find_overlap(sorted);
  if (earlier == nullptr) return;

  std::vector<std::string> names;
  for_each_buffer(operands, [&](const Operand& operand, int part) { names.push_back(operand.buffer_name(part)); });
  const auto [written, other] = later->is_written ? std::pair(later, earlier) : std::pair(earlier, later);
  fail(KL_INVALID, "{} is written, and overlaps {}", names[written - buffers.data()], names[other - buffers.data()]);
}

bool is_in_its_place(const Buffer& buffer, Device& device, void* stream) {
  return buffer.extent == 0 ||
         judge(device.locate(buffer.region.data), buffer.is_on_host, buffer.extent, device, stream) == Misplaced::kNo;
}

bool has_overlap(std::span<const Buffer*> buffers) { return find_overlap(buffers).first != nullptr; }

bool is_usable(kl_report* report, Device& device, void* stream) {
  const Placement place = device.locate(report);
  return judge(place, place.kind == Kind::kHost, sizeof(kl_report), device, stream) == Misplaced::kNo;
}

}  // namespace kernlet
