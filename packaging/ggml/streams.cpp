// A stream, as ggml drives it.
#include "core/base/tensors.hpp"
#include "packaging/ggml/device/stream.hpp"
#include "packaging/ggml/tables.hpp"

namespace kernlet::ggml {
namespace {

// It tells this backend's streams from others'.
constexpr uint8_t kGuid[16] = {0x6B, 0x65, 0x72, 0x6E, 0x6C, 0x65, 0x74, 0x9D,
                               0x41, 0xC7, 0x0E, 0x5A, 0xB3, 0x28, 0xF6, 0x94};

struct ExposedStream {
  explicit ExposedStream(Exposed& exposed) : exposed(exposed), stream(exposed.device) {}

  Exposed& exposed;
  Stream stream;
  Handle<ExposedStream> handle{.own = this};
};

ExposedStream& owner_of(void* handle) { return Handle<ExposedStream>::of(handle); }

template <class Body>
void on_stream(void* handle, const Body& body) {
  Stream& stream = owner_of(handle).stream;
  or_fail_device(stream.device(), [&] { body(stream); });
}

void set_async(void* handle, Tensor* tensor, const void* from, size_t offset, size_t bytes) {
  on_stream(handle,
            [&](Stream& stream) { stream.copy(from, advance(tensor->data, static_cast<int64_t>(offset)), bytes); });
}

void get_async(void* handle, const Tensor* tensor, void* to, size_t offset, size_t bytes) {
  on_stream(handle,
            [&](Stream& stream) { stream.copy(advance(tensor->data, static_cast<int64_t>(offset)), to, bytes); });
}

// The copy is on the source's stream, so that stream's later work cannot overwrite the source first.
bool copy_async(void* source, void* target, const Tensor* from, Tensor* to) {
  if (*static_cast<void**>(source) != kGuid || device_holding(from->root().buffer) != &owner_of(source).exposed ||
      device_holding(to->root().buffer) != &owner_of(target).exposed)
    return false;
  on_stream(target, [&](Stream& stream) {
    Stream& sender = owner_of(source).stream;
    if (&sender != &stream) sender.wait_for(stream);
    sender.copy(from->data, to->data, bytes_of(*from));
    if (&sender != &stream) stream.wait_for(sender);
  });
  return true;
}

Status compute(void* handle, const Cgraph* graph) {
  Stream& stream = owner_of(handle).stream;
  if (stream.device().has_failed()) return kFailed;
  return or_log(kFailed, [&] {
    try {
      stream.compute(*graph);
      return kSuccess;
    } catch (const kl::Error& error) {
      if (error.status() != KL_NO_MEMORY) throw;
      log_error(error.what());
      return kAllocationFailed;
    }
  });
}

const OwnedEvent& event_of(const Event* event) { return *static_cast<const OwnedEvent*>(event->context); }

}  // namespace

void* make_stream(Exposed& exposed) {
  auto* own = new ExposedStream(exposed);
  WordWriter(own->handle.words)
      .pointer(kGuid)
      .function([](void* handle) { return owner_of(handle).exposed.name.c_str(); })
      .function([](void* handle) { delete &owner_of(handle); })
      .function(set_async)
      .function(get_async)
      .skip(Host::get().layout().stream == 14 ? 0 : 2)
      .function(copy_async)
      .function([](void* handle) { on_stream(handle, [](Stream& stream) { stream.synchronize(); }); })
      .skip(4)
      .function(compute)
      .function([](void* handle, Event* event) {
        on_stream(handle, [&](Stream& stream) { stream.record(event_of(event)); });
      })
      .function([](void* handle, Event* event) {
        on_stream(handle, [&](Stream& stream) { stream.wait_for(event_of(event).get()); });
      })
      .skip(1)
      .pointer(&exposed.handle);
  return &own->handle;
}

}  // namespace kernlet::ggml
