// A device, its backend, and what has been made through them.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "core/runtime/backend.hpp"
#include "core/runtime/device.hpp"

namespace kernlet {

class Context {
 public:
  // `make_backend` runs with the device entered.
  template <class MakeBackend>
  Context(Settings settings, std::unique_ptr<Device> device, const MakeBackend& make_backend)
      : settings_(std::move(settings)), device_(std::move(device)) {
    const DeviceScope scope(*device_);
    Allocation report = make_report();
    backend_ = make_backend();
    report_ = std::move(report);
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Backend& backend() const { return *backend_; }
  // On the device, for queued calls that bring none.
  [[nodiscard]] kl_report* report() const { return static_cast<kl_report*>(report_.get()); }

  void* allocate(Memory kind, int64_t bytes);
  void release(void* data);
  void* create_stream();
  void destroy_stream(void* stream);
  void synchronize(void* stream);
  [[nodiscard]] std::string describe() const;

 private:
  Allocation make_report();

  Settings settings_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Backend> backend_;
  Allocation report_;
  std::mutex mutex_;  // For the two below.
  std::map<void*, Allocation> allocations_;
  std::set<void*> streams_;
};

// Chooses the device and the backend.
std::unique_ptr<Context> open_context(const Settings& settings);

// Waits for the stream, and throws the fault that a report on the device holds, clearing it.
void raise_reported_fault(Device& device, kl_report* report, void* stream);

}  // namespace kernlet
