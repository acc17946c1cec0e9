// A processor's memory and streams. Every member throws Error on failure, except those that release something.
#pragma once

#include <kernlet/kernlet.h>

#include <functional>
#include <memory>
#include <string>

#include "core/runtime/region.hpp"

namespace kernlet {

struct Gpu;

constexpr int64_t kAlignment = 256;

enum class Memory : uint8_t {
  kDevice,
  kPinned,
  kGraph  // On the device, and owned by the graph that the stream is being captured into.
};

// Where a pointer really leads.
struct Placement {
  enum class Kind : uint8_t { kUnknown, kHost, kDevice, kManaged };
  Kind kind = Kind::kUnknown;  // Ordinary host memory is unknown to a driver.
  int32_t device_id = 0;
  int64_t bytes_left = 0;  // To the end of the allocation; 0 if not known.
};

struct MemoryInfo {
  int64_t free = 0;
  int64_t total = 0;
};

class Device {
 public:
  Device(int32_t type, int32_t id, std::string name) : type_(type), id_(id), name_(std::move(name)) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] int32_t type() const { return type_; }
  [[nodiscard]] int32_t id() const { return id_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  // False in a forked child, where nothing else may be called.
  [[nodiscard]] virtual bool belongs_to_this_process() const = 0;

  // What `leave` must undo.
  struct Entered {
    bool has_pushed_context = false;
    bool has_relaxed_capture = false;
    int capture_mode = 0;
  };
  // kQueueing promises not to allocate, load or wait, which saves two driver calls.
  enum class Purpose : bool { kAnything, kQueueing };
  // The members after these two need the thread to have entered. DeviceScope does both.
  virtual Entered enter(Purpose purpose) = 0;
  virtual void leave(Entered entered) noexcept = 0;

  virtual MemoryInfo memory_info() = 0;
  virtual void* allocate(Memory kind, int64_t bytes, void* stream) = 0;
  virtual void release(Memory kind, void* data, void* stream) noexcept = 0;
  virtual Placement locate(const void* data) = 0;

  virtual void* create_stream() = 0;
  virtual void destroy_stream(void* stream) noexcept = 0;
  virtual bool is_capturing(void* stream) = 0;
  virtual void synchronize(void* stream) = 0;
  virtual void drain(void* stream) noexcept = 0;  // Synchronizes, for clean-up.

  // An event that was never recorded has happened.
  virtual void* create_event() = 0;
  virtual void destroy_event(void* event) noexcept = 0;
  virtual void record(void* event, void* stream) = 0;
  virtual void queue_wait(void* stream, void* event) = 0;
  virtual bool has_happened(void* event) = 0;
  virtual void wait(void* event) = 0;
  virtual void drain_event(void* event) noexcept = 0;

  // Both are queued. The regions of a copy are one plane of the same rows, and each is on the host or on the device.
  virtual void copy(const Region& from, const Region& to, void* stream) = 0;
  virtual void fill(void* data, uint8_t value, int64_t bytes, void* stream) = 0;
  void zero(void* data, int64_t bytes, void* stream) { fill(data, 0, bytes, stream); }

  // A graph of what `queue` puts on the stream.
  virtual void* capture(void* stream, const std::function<void()>& queue) = 0;
  virtual void launch_graph(void* graph, void* stream) = 0;
  virtual void destroy_graph(void* graph) noexcept = 0;

 private:
  int32_t type_;
  int32_t id_;
  std::string name_;
};

std::unique_ptr<Device> make_cuda_device(const Gpu& gpu);

class DeviceScope {
 public:
  explicit DeviceScope(Device& device, Device::Purpose purpose = Device::Purpose::kAnything)
      : device_(device), entered_(device.enter(purpose)) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.leave(entered_); }

 private:
  Device& device_;
  Device::Entered entered_;
};

struct Release {
  Device* device = nullptr;
  Memory kind = Memory::kDevice;
  void* stream = nullptr;
  void operator()(void* data) const noexcept { device->release(kind, data, stream); }
};

template <void (Device::*kDestroy)(void*) noexcept>
struct Destroy {
  Device* device = nullptr;
  void operator()(void* handle) const noexcept { (device->*kDestroy)(handle); }
};

// These end inside a DeviceScope.
using Allocation = std::unique_ptr<void, Release>;
using Stream = std::unique_ptr<void, Destroy<&Device::destroy_stream>>;
using Event = std::unique_ptr<void, Destroy<&Device::destroy_event>>;

inline Stream make_stream(Device& device) { return {device.create_stream(), {&device}}; }
inline Event make_event(Device& device) { return {device.create_event(), {&device}}; }

inline Allocation allocate(Device& device, Memory kind, int64_t bytes, void* stream = nullptr) {
  return {device.allocate(kind, bytes, stream), {&device, kind, stream}};
}

}  // namespace kernlet
