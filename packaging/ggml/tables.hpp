// The structs of functions through which ggml drives a device. No exception may leave those functions.
#pragma once

#include <memory>

#include "packaging/ggml/device/device.hpp"
#include "packaging/ggml/host/host.hpp"

namespace kernlet::ggml {

// A struct that ggml holds by its address. Its words are ggml's, and the rest is the backend's own.
template <class Own>
struct Handle {
  Words words{};
  Own* own = nullptr;

  static Own& of(void* address) { return *static_cast<Handle*>(address)->own; }
};

// Fills a struct's words in order.
class WordWriter {
 public:
  explicit WordWriter(Words& words) : words_(words) {}

  template <class Function>
  WordWriter& function(Function function) {
    return pointer(reinterpret_cast<void*>(+function));
  }
  WordWriter& pointer(const void* value) {
    words_.at(next_++) = const_cast<void*>(value);
    return *this;
  }
  // Leaves functions that are optional null.
  WordWriter& skip(int count) {
    next_ += count;
    return *this;
  }

 private:
  Words& words_;
  int next_ = 0;
};

// A device with all that ggml sees of it.
struct Exposed {
  Exposed(DeviceInfo info, size_t index, void* registry);

  Device device;
  std::string name;
  std::string host_name;
  Handle<Exposed> handle;
  Handle<Exposed> buffer_type;
  Handle<Exposed> host_buffer_type;
};

// In the registry's order.
std::vector<std::unique_ptr<Exposed>>& exposed_devices();
// Null unless the buffer is in the memory of one of them.
Exposed* device_holding(const Buffer* buffer);

void fill_buffer_types(Exposed& exposed);
void* make_stream(Exposed& exposed);

// Runs `body`. If it throws, the reason is logged and the result is `otherwise`.
template <class Result, class Body>
Result or_log(Result otherwise, const Body& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    log_error(error.what());
    return otherwise;
  }
}

// For a function that has no result to fail with.
template <class Body>
void or_fail_device(Device& device, const Body& body) noexcept {
  try {
    body();
  } catch (const std::exception& error) {
    device.note_failure(error.what());
  }
}

}  // namespace kernlet::ggml
