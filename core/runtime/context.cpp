#include "core/runtime/context.hpp"

#include "core/base/error.hpp"
#include "core/base/json.hpp"
#include "core/base/log.hpp"

namespace kernlet {

Allocation Context::make_report() {
  Allocation report = kernlet::allocate(*device_, Memory::kDevice, sizeof(kl_report));
  // The default stream would wait for the program's own work.
  const auto destroy = [&](void* stream) { device_->destroy_stream(stream); };
  const std::unique_ptr<void, decltype(destroy)> stream(device_->create_stream(), destroy);
  device_->zero(report.get(), sizeof(kl_report), stream.get());
  device_->synchronize(stream.get());
  return report;
}

Context::~Context() {
  try {
    const DeviceScope scope(*device_);
    for (void* stream : streams_) device_->destroy_stream(stream);
    allocations_.clear();
    report_.reset();
    backend_.reset();
  } catch (const std::exception& error) {
    // The device cannot be entered, as in a forked child, so nothing on it may be touched.
    log(KL_LOG_INFO, error.what());
    for (auto& entry : allocations_) std::ignore = entry.second.release();
    std::ignore = report_.release();
    std::ignore = backend_.release();
  }
}

void* Context::allocate(Memory kind, int64_t bytes) {
  const DeviceScope scope(*device_);
  Allocation allocation = kernlet::allocate(*device_, kind, bytes);
  void* data = allocation.get();
  const std::lock_guard lock(mutex_);
  allocations_.emplace(data, std::move(allocation));
  return data;
}

void Context::release(void* data) {
  const DeviceScope scope(*device_);
  std::unique_lock lock(mutex_);
  const auto entry = allocations_.extract(data);
  lock.unlock();  // Freeing may wait for the device.
  if (entry.empty()) fail(KL_INVALID, "data is {}, which this context did not allocate, or has freed already", data);
}

void* Context::create_stream() {
  const DeviceScope scope(*device_);
  void* stream = device_->create_stream();
  const std::lock_guard lock(mutex_);
  if (stream != nullptr) streams_.insert(stream);
  return stream;
}

void Context::destroy_stream(void* stream) {
  const DeviceScope scope(*device_);
  const std::lock_guard lock(mutex_);
  if (streams_.erase(stream) == 0) {
    fail(KL_INVALID, "stream is {}, which this context did not create, or has destroyed already", stream);
  }
  device_->destroy_stream(stream);
}

void Context::synchronize(void* stream) {
  const DeviceScope scope(*device_);
  if (device_->is_capturing(stream))
    fail(KL_INVALID, "stream is being captured into a graph, so it cannot be waited for");
  raise_reported_fault(*device_, report(), stream);
}

std::string Context::describe() const {
  std::vector<std::string> kernels;
  for (const Backend::Kernel& kernel : backend_->kernels()) {
    kernels.push_back(json_object({{"name", json_string(kernel.name)}, {"operation", json_string(kernel.operation)}}));
  }
  return json_object({{"device", json_string(device_->type() == KL_CPU ? "cpu" : format("cuda:{}", device_->id()))},
                      {"name", json_string(device_->name())},
                      {"backend", json_string(backend_->name())},
                      {"plugin_path", json_string_or_null(backend_->path())},
                      {"kernels", json_array(kernels)}});
}

void raise_reported_fault(Device& device, kl_report* report, void* stream) {
  kl_report seen{};
  device.copy({report, sizeof(seen)}, {&seen, sizeof(seen)}, stream);
  device.synchronize(stream);
  if (seen.status == KL_OK) return;
  device.zero(report, sizeof(seen), stream);
  device.synchronize(stream);
  if (seen.cause == KL_CAUSE_NOT_FINITE) {
    fail(seen.status, "element {} of the tensor to quantize is NaN or infinite", seen.position - 1);
  }
  fail(seen.status, "a kernel found a fault of kind {} at element {}", seen.cause, seen.position - 1);
}

}  // namespace kernlet
