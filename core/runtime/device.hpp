// A processor's memory and streams. Every member throws Error on failure, except those that release something.
#pragma once

#include <kernlet/kernlet.h>

#include <memory>
#include <string>

#include "core/runtime/region.hpp"

namespace kernlet {

struct Gpu;

constexpr int64_t kAlignment = 256;

enum class Memory : uint8_t {
  kDevice,
  kPinned,
  kQueued  // On the device, allocated and freed in the order of a stream.
};

// Where a pointer really leads.
struct Placement {
  enum class Kind : uint8_t { kUnknown, kHost, kDevice, kManaged };
  Kind kind = Kind::kUnknown;  // Ordinary host memory is unknown to a driver.
  int32_t device_id = 0;
  int64_t bytes_left = 0;  // To the end of the allocation; 0 if not known.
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

  // The members after these two need the thread to have entered. DeviceScope does both.
  virtual void enter() = 0;
  virtual void leave() noexcept = 0;

  virtual void* allocate(Memory kind, int64_t bytes, void* stream) = 0;
  virtual void release(Memory kind, void* data, void* stream) noexcept = 0;
  virtual Placement locate(const void* data) = 0;

  virtual void* create_stream() = 0;
  virtual void destroy_stream(void* stream) noexcept = 0;
  virtual bool is_capturing(void* stream) = 0;
  virtual void synchronize(void* stream) = 0;

  // Both are queued. The regions of a copy have the same rows, and each is on the host or on the device.
  virtual void copy(const Region& from, const Region& to, void* stream) = 0;
  virtual void zero(void* data, int64_t bytes, void* stream) = 0;

 private:
  int32_t type_;
  int32_t id_;
  std::string name_;
};

std::unique_ptr<Device> make_host_device();
std::unique_ptr<Device> make_cuda_device(const Gpu& gpu);

class DeviceScope {
 public:
  explicit DeviceScope(Device& device) : device_(device) { device.enter(); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.leave(); }

 private:
  Device& device_;
};

struct Release {
  Device* device = nullptr;
  Memory kind = Memory::kDevice;
  void* stream = nullptr;
  void operator()(void* data) const noexcept { device->release(kind, data, stream); }
};

// Must end inside a DeviceScope.
using Allocation = std::unique_ptr<void, Release>;

inline Allocation allocate(Device& device, Memory kind, int64_t bytes, void* stream = nullptr) {
  return {device.allocate(kind, bytes, stream), {&device, kind, stream}};
}

}  // namespace kernlet
