// A context that stages its operands as a GPU's does, and runs the pieces on the CPU backend.
#pragma once

#include <cstring>
#include <map>

#include "core/runtime/context.hpp"
#include "core/runtime/host_device.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

// Host memory that poses as a small GPU's, so that every host operand is staged. It overstates what is free.
class SmallDevice final : public HostDevice {
 public:
  SmallDevice(int64_t capacity, bool pins) : HostDevice(KL_CUDA), room_(capacity), pins_(pins) {}

  void* allocate(Memory kind, int64_t bytes, void* stream) override {
    const int64_t counted = kind == Memory::kDevice ? bytes : 0;
    if (counted > room_ || (kind == Memory::kPinned && !pins_)) fail(KL_NO_MEMORY, "refused");
    void* data = HostDevice::allocate(kind, bytes, stream);
    std::memset(data, 0xFF, bytes);
    room_ -= sizes_[data] = counted;
    return data;
  }
  void release(Memory kind, void* data, void* stream) noexcept override {
    room_ += sizes_.extract(data).mapped();
    HostDevice::release(kind, data, stream);
  }
  Placement locate(const void* /*data*/) override { return {}; }
  void copy(const Region& from, const Region& to, void* stream) override {
    copied_bytes += from.bytes();
    HostDevice::copy(from, to, stream);
  }

  static inline int64_t copied_bytes = 0;

 private:
  int64_t room_;
  bool pins_;
  std::map<void*, int64_t> sizes_;
};

inline kl::Context small_context(int64_t capacity, bool pins = true, const Settings& settings = {}) {
  const auto backend = [](Providers::Backends& backends) -> const Backend& {
    return *backends.emplace_back(std::make_unique<Backend>(cpu::configure({})));
  };
  return kl::Context::adopt(
      reinterpret_cast<kl_context*>(new Context(settings, std::make_unique<SmallDevice>(capacity, pins), backend)));
}

}  // namespace kernlet::test
