#include "core/runtime/placement.hpp"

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
      for (const Buffer& other : buffers) {
        const bool written = operand.access != Access::kRead;
        if ((written || other.operand->access != Access::kRead) && overlap(buffer.region, other.region)) {
          fail(KL_INVALID, "{} is written, and overlaps {}", (written ? buffer : other).name(),
               (written ? other : buffer).name());
        }
      }
      buffers.push_back(buffer);
    }
  }
}

}  // namespace kernlet
