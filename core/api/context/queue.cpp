#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"

using namespace kernlet;

namespace {

// A whole entry point, whose `body` gets the context's device.
kl_status on_device(const char* function, kl_context* context, const std::function<void(Device&)>& body) {
  return guarded(function, [&] {
    Device& device = context_of(context).device();
    const DeviceScope scope(device);
    body(device);
  });
}

Region bytes_at(const char* name, const void* data, uint64_t bytes) {
  if (bytes > kLargestSize) fail(KL_INVALID, "bytes is {}, which no device holds", bytes);
  if (data == nullptr && bytes > 0) fail(KL_INVALID, "{} is NULL; expected {} bytes", name, bytes);
  return {const_cast<void*>(data), static_cast<int64_t>(bytes)};
}

void* event_of(const Device& device, void* event) {
  if (event == nullptr && device.type() != KL_CPU) fail(KL_INVALID, "event is NULL; expected one from kl_event_create");
  return event;
}

}  // namespace

kl_status kl_queue_copy(kl_context* context, const void* from, void* to, uint64_t bytes, void* stream) {
  return on_device(__func__, context, [&](Device& device) {
    const Region source = bytes_at("from", from, bytes);
    const Region target = bytes_at("to", to, bytes);
    if (bytes == 0) return;
    if (overlap(source, target)) fail(KL_INVALID, "to is written, and overlaps from");
    device.copy(source, target, stream);
  });
}

kl_status kl_queue_fill(kl_context* context, int32_t value, void* to, uint64_t bytes, void* stream) {
  return on_device(__func__, context, [&](Device& device) {
    if (value < 0 || value > UINT8_MAX) fail(KL_INVALID, "value is {}; expected 0 to 255", value);
    const Region target = bytes_at("to", to, bytes);
    if (bytes > 0) device.fill(to, static_cast<uint8_t>(value), target.bytes(), stream);
  });
}

kl_status kl_event_create(kl_context* context, void** event) {
  return on_device(__func__, context, [&](Device& device) {
    required("event", event) = nullptr;
    *event = device.create_event();
  });
}

kl_status kl_event_destroy(kl_context* context, void* event) {
  return on_device(__func__, context, [&](Device& device) {
    if (event != nullptr) device.destroy_event(event);
  });
}

kl_status kl_event_record(kl_context* context, void* event, void* stream) {
  return on_device(__func__, context, [&](Device& device) { device.record(event_of(device, event), stream); });
}

kl_status kl_queue_wait(kl_context* context, void* event, void* stream) {
  return on_device(__func__, context, [&](Device& device) { device.queue_wait(stream, event_of(device, event)); });
}

kl_status kl_event_synchronize(kl_context* context, void* event) {
  return on_device(__func__, context, [&](Device& device) { device.wait(event_of(device, event)); });
}

kl_status kl_graph_capture(kl_context* context, void* stream, kl_status (*queue)(void* user), void* user,
                           void** graph) {
  return on_device(__func__, context, [&](Device& device) {
    required("graph", graph) = nullptr;
    if (queue == nullptr) fail(KL_INVALID, "queue is NULL; expected a function that queues the work");
    *graph = device.capture(stream, [&] {
      if (const kl_status status = queue(user); status != KL_OK) fail(status, "queue failed: {}", kl_last_error());
    });
  });
}

kl_status kl_graph_launch(kl_context* context, void* graph, void* stream) {
  return on_device(__func__, context, [&](Device& device) {
    if (graph == nullptr) fail(KL_INVALID, "graph is NULL; expected one from kl_graph_capture");
    device.launch_graph(graph, stream);
  });
}

kl_status kl_graph_destroy(kl_context* context, void* graph) {
  return on_device(__func__, context, [&](Device& device) {
    if (graph != nullptr) device.destroy_graph(graph);
  });
}
