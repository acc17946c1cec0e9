// The CPU as a device: work is done when its call returns, so there are no streams.
#pragma once

#include <cstring>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/base/tensors.hpp"
#include "core/runtime/device.hpp"

namespace kernlet {

class HostDevice : public Device {
 public:
  explicit HostDevice(int32_t type = KL_CPU) : Device(type, 0, "the host") {}

  [[nodiscard]] bool belongs_to_this_process() const override { return true; }
  Entered enter(Purpose /*purpose*/) override { return {}; }
  void leave(Entered /*entered*/) noexcept override {}

  // The kernel gives up its caches on demand, so all of it counts as free.
  MemoryInfo memory_info() override {
    const int64_t total = system::physical_memory();
    return {total, total};
  }

  void* allocate(Memory /*kind*/, int64_t bytes, void* /*stream*/) override {
    void* data = system::allocate_aligned(kAlignment, round_up(bytes, kAlignment));
    if (data == nullptr) fail(KL_NO_MEMORY, "the host has no room for {} more bytes", bytes);
    return data;
  }
  void release(Memory /*kind*/, void* data, void* /*stream*/) noexcept override { system::free_aligned(data); }
  Placement locate(const void* /*data*/) override { return {.kind = Placement::Kind::kHost}; }

  void* create_stream() override { return nullptr; }
  void destroy_stream(void* /*stream*/) noexcept override {}
  bool is_capturing(void* /*stream*/) override { return false; }
  void synchronize(void* /*stream*/) override {}
  void drain(void* /*stream*/) noexcept override {}

  void* create_event() override { return nullptr; }
  void destroy_event(void* /*event*/) noexcept override {}
  void record(void* /*event*/, void* /*stream*/) override {}
  void queue_wait(void* /*stream*/, void* /*event*/) override {}
  bool has_happened(void* /*event*/) override { return true; }
  void wait(void* /*event*/) override {}
  void drain_event(void* /*event*/) noexcept override {}

  void copy(const Region& from, const Region& to, void* /*stream*/) override {
    for (int64_t row = 0; row < from.rows; ++row) {
      std::memcpy(advance(to.data, row * to.pitch), advance(from.data, row * from.pitch), from.row_bytes);
    }
  }
  void fill(void* data, uint8_t value, int64_t bytes, void* /*stream*/) override { std::memset(data, value, bytes); }

  void* capture(void* /*stream*/, const std::function<void()>& /*queue*/) override { refuse_graphs(); }
  void launch_graph(void* /*graph*/, void* /*stream*/) override { refuse_graphs(); }
  void destroy_graph(void* /*graph*/) noexcept override {}

 private:
  [[noreturn]] static void refuse_graphs() { fail(KL_UNSUPPORTED, "the context is on the CPU, which has no graphs"); }
};

}  // namespace kernlet
