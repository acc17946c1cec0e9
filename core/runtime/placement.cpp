#include "core/runtime/placement.hpp"

#include <algorithm>

#include "core/base/error.hpp"

namespace kernlet {
namespace {

struct Buffer {
  const Operand* operand;
  int index;
  Region region;

  [[nodiscard]] std::string name() const { return operand->buffer_name(index); }
};

void check_place(const Buffer& buffer, Device& device, void* stream) {
  using Kind = Placement::Kind;
  void* data = buffer.region.data;
  if (data == nullptr) {
    fail(KL_INVALID, "{} has a NULL pointer; expected {} bytes", buffer.name(), buffer.region.extent());
  }
  const Placement place = device.locate(data);
  if (buffer.operand->value.view.device == KL_CPU) {
    if (place.kind == Kind::kDevice) {
      fail(KL_INVALID, "{} is marked as host memory, but {} is on GPU {}", buffer.name(), data, place.device_id);
    }
  } else if (place.kind == Kind::kHost || (place.kind == Kind::kUnknown && !device.is_capturing(stream))) {
    // While a graph is captured, the driver may not know the addresses that the graph will allocate.
    fail(KL_INVALID, "{} must be in the memory of GPU {}, but {} is host memory, or was freed", buffer.name(),
         device.id(), data);
  } else if (place.kind == Kind::kDevice && place.device_id != device.id()) {
    fail(KL_INVALID, "{} is in the memory of GPU {}, but the context is on GPU {}", buffer.name(), place.device_id,
         device.id());
  }
  if (place.bytes_left > 0 && place.bytes_left < buffer.region.extent()) {
    fail(KL_INVALID, "{} is too small: it needs {} bytes, and its allocation ends after {}", buffer.name(),
         buffer.region.extent(), place.bytes_left);
  }
}

// A call may have thousands of arrays, so only those whose extents meet are compared.
void refuse_overlaps(std::vector<Buffer>& buffers) {
  const auto start = [](const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.region.data); };
  std::ranges::sort(buffers, {}, start);
  for (auto low = buffers.begin(); low != buffers.end(); ++low) {
    for (auto high = low + 1; high != buffers.end() && start(*high) < start(*low) + low->region.extent(); ++high) {
      const auto [earlier, later] =
          std::minmax(*low, *high, [](const Buffer& a, const Buffer& b) { return a.operand < b.operand; });
      const bool is_later_written = later.operand->access != Access::kRead;
      if ((is_later_written || earlier.operand->access != Access::kRead) && overlap(low->region, high->region)) {
        fail(KL_INVALID, "{} is written, and overlaps {}", (is_later_written ? later : earlier).name(),
             (is_later_written ? earlier : later).name());
      }
    }
  }
}

}  // namespace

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
  for (const Operand& operand : operands) {
    for (int index = 0; index < operand.buffer_count(); ++index) {
      const Buffer buffer{&operand, index, operand.buffer(index)};
      if (buffer.region.bytes() == 0) continue;
      check_place(buffer, device, stream);
      buffers.push_back(buffer);
    }
  }
  refuse_overlaps(buffers);
}

}  // namespace kernlet
