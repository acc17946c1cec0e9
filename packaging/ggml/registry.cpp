// The backend's entry points, its registry and its devices.
#include <kernlet/ggml.h>

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/client/context.hpp"
#include "packaging/ggml/lower/lowering.hpp"
#include "packaging/ggml/tables.hpp"

namespace kernlet::ggml {
namespace {

constexpr const char* kRegistryName = "kernlet";

Exposed& exposed_of(void* handle) { return Handle<Exposed>::of(handle); }

void get_memory(void* handle, size_t* free, size_t* total) {
  const kl_memory_info memory =
      or_log(kl_memory_info{}, [&] { return memory_of(exposed_of(handle).device.context().get()); });
  *free = memory.free;
  *total = memory.total;
}

void get_properties(void* handle, DeviceProperties* properties) {
  const Exposed& own = exposed_of(handle);
  const DeviceInfo& info = own.device.info();
  *properties = {own.name.c_str(),
                 info.description.c_str(),
                 0,
                 0,
                 kGpuDevice,
                 info.pci_address.empty() ? nullptr : info.pci_address.c_str(),
                 true,
                 true,
                 false,
                 true,
                 true};
  get_memory(handle, &properties->memory_free, &properties->memory_total);
}

// A source in another GPU's memory is out of reach.
bool supports_op(void* handle, const Tensor* node) {
  const auto is_elsewhere = [&](const Tensor* source) {
    const Exposed* holder = source != nullptr ? device_holding(source->buffer) : nullptr;
    return holder != nullptr && holder != &exposed_of(handle);
  };
  return or_log(false, [&] { return std::ranges::none_of(node->src, is_elsewhere) && is_supported(*node); });
}

// Weights that stay on the host are worth uploading for a batch.
bool offloads_op(void* /*handle*/, const Tensor* node) {
  constexpr int64_t kFewestTokens = 32;
  return or_log(false, [&] {
    const Op op = op_of(*node);
    const int64_t tokens =
        op == Op::kMulMat ? node->ne[1] : (op == Op::kMulMatId || op == Op::kRope ? node->ne[2] : node->rows());
    return op != Op::kGetRows && tokens >= kFewestTokens;
  });
}

Event* make_event(void* handle) {
  return or_log<Event*>(nullptr, [&] {
    auto event = std::make_unique<Event>(Event{handle, nullptr});
    event->context = new OwnedEvent(exposed_of(handle).device.context());
    return event.release();
  });
}

void free_event(void* /*handle*/, Event* event) {
  delete static_cast<OwnedEvent*>(event->context);
  delete event;
}

void synchronize_event(void* handle, Event* event) {
  or_fail_device(exposed_of(handle).device, [&] { static_cast<OwnedEvent*>(event->context)->synchronize(); });
}

// ggml_backend_reg.
struct Registry {
  int32_t api_version;
  const char* (*name)(void*) = [](void*) { return kRegistryName; };
  size_t (*device_count)(void*) = [](void*) { return exposed_devices().size(); };
  void* (*device)(void*, size_t) = [](void*, size_t index) -> void* {
    return index < exposed_devices().size() ? &exposed_devices()[index]->handle : nullptr;
  };
  void* (*find_function)(void*, const char*) = nullptr;
  void* context = nullptr;
};

// Why the registry has no devices.
std::string& problem() {
  static auto& text = *new std::string;
  return text;
}

// Throws if this ggml cannot take one.
Registry& registry() {
  static Registry& made = *[] {
    auto* own = new Registry{Host::get().api_version()};
    try {
      for (DeviceInfo& info : find_devices())
        exposed_devices().push_back(std::make_unique<Exposed>(std::move(info), exposed_devices().size(), own));
    } catch (const Error& error) {
      problem() = error.what();
    }
    return own;
  }();
  return made;
}

void register_once() {
  static std::mutex registering;
  const std::lock_guard lock(registering);
  Registry& own = registry();
  if (!problem().empty()) throw Error(KL_NO_BACKEND, problem());
  void* library = system::loaded_library("ggml");
  const auto find = reinterpret_cast<void* (*)(const char*)>(
      library != nullptr ? system::symbol_in(library, "ggml_backend_reg_by_name") : nullptr);
  const auto add = reinterpret_cast<void (*)(void*)>(
      library != nullptr ? system::symbol_in(library, "ggml_backend_register") : nullptr);
  if (find == nullptr || add == nullptr)
    fail(KL_NO_BACKEND, "this process has loaded no libggml with ggml_backend_register; load llama.cpp first");
  if (find(kRegistryName) == nullptr) add(&own);
}

}  // namespace

Exposed::Exposed(DeviceInfo info, size_t index, void* registry)
    : device(std::move(info)), name(formatted("KERNLET{}", index)), host_name(name + "_Host"), handle{.own = this} {
  fill_buffer_types(*this);
  WordWriter(handle.words)
      .function([](void* own) { return exposed_of(own).name.c_str(); })
      .function([](void* own) { return exposed_of(own).device.info().description.c_str(); })
      .function(get_memory)
      .function([](void*) { return kGpuDevice; })
      .function(get_properties)
      .function([](void* own, const char* /*parameters*/) {
        return or_log<void*>(nullptr, [&] { return make_stream(exposed_of(own)); });
      })
      .function([](void* own) -> void* { return &exposed_of(own).buffer_type; })
      .function([](void* own) -> void* { return &exposed_of(own).host_buffer_type; })
      .skip(1)
      .function(supports_op)
      .function([](void* own, void* type) { return type == &exposed_of(own).buffer_type; })
      .function(offloads_op)
      .function(make_event)
      .function(free_event)
      .function(synchronize_event)
      .pointer(registry);
}

std::vector<std::unique_ptr<Exposed>>& exposed_devices() {
  static auto& devices = *new std::vector<std::unique_ptr<Exposed>>;
  return devices;
}

}  // namespace kernlet::ggml

using namespace kernlet::ggml;

// A registry without devices lets llama.cpp go on without a further error of its own.
extern "C" KL_API void* ggml_backend_init() {
  return or_log<void*>(nullptr, [] {
    Registry& own = registry();
    if (!problem().empty()) log_error(problem());
    return &own;
  });
}

kl_status kl_ggml_register() {
  try {
    register_once();
    return KL_OK;
  } catch (const kl::Error& error) {
    return kl_fail(error.status(), __func__, error.what());
  } catch (const std::exception& error) {
    return kl_fail(KL_INTERNAL, __func__, error.what());
  }
}
