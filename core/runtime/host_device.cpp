// The CPU as a device: work is done when its call returns, so there are no streams.
#include <cstdlib>
#include <cstring>

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/device.hpp"

namespace kernlet {
namespace {

class HostDevice final : public Device {
 public:
  HostDevice() : Device(KL_CPU, 0, "CPU") {}

  void enter() override {}
  void leave() noexcept override {}

  void* allocate(Memory /*kind*/, int64_t bytes, void* /*stream*/) override {
    void* data = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
    if (data == nullptr) fail(KL_NO_MEMORY, "the host has no room for {} more bytes", bytes);
    return data;
  }
  void release(Memory /*kind*/, void* data, void* /*stream*/) noexcept override { std::free(data); }
  Placement locate(const void* /*data*/) override { return {.kind = Placement::Kind::kHost}; }

  void* create_stream() override { return nullptr; }
  void destroy_stream(void* /*stream*/) noexcept override {}
  bool is_capturing(void* /*stream*/) override { return false; }
  void synchronize(void* /*stream*/) override {}

  void copy(const Region& from, const Region& to, void* /*stream*/) override {
    for (int64_t row = 0; row < from.rows; ++row) {
      std::memcpy(advance(to.data, row * to.pitch), advance(from.data, row * from.pitch), from.row_bytes);
    }
  }
  void zero(void* data, int64_t bytes, void* /*stream*/) override { std::memset(data, 0, bytes); }
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace kernlet
