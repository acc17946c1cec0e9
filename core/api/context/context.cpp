#include "core/api/boundary.hpp"
#include "loader/diagnosis.hpp"

using namespace kernlet;

kl_status kl_context_create(const kl_context_options* options, kl_context** context) {
  return guarded(__func__, [&] {
    required("context", context) = nullptr;
    *context = reinterpret_cast<kl_context*>(open_context(resolve_settings(read_struct("options", options))).release());
  });
}

kl_status kl_context_destroy(kl_context* context) {
  delete reinterpret_cast<Context*>(context);
  return KL_OK;
}

kl_status kl_context_device(kl_context* context, int32_t* device, int32_t* device_id) {
  return guarded(__func__, [&] {
    const Device& own = context_of(context).device();
    required("device", device);
    required("device_id", device_id) = own.id();
    *device = own.type();
  });
}

kl_status kl_context_warm(kl_context* context) {
  return guarded(__func__, [&] {
    const DeviceScope scope(context_of(context).device());
    context_of(context).backend().warm();
  });
}

kl_status kl_describe(kl_context* context, const char* topic, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const std::string_view name = &required("topic", topic);
    if (name != "system" && name != "context") fail(KL_INVALID, "topic is \"{}\"; expected system or context", name);
    const std::string text = name == "context" ? context_of(context).describe()
                                               : describe_system(context != nullptr ? context_of(context).settings()
                                                                                    : resolve_plugin_settings({}));
    required("needed", needed) = text.size() + 1;
    if (capacity == 0) return;
    if (capacity < *needed) fail(KL_INVALID, "capacity is {}, and the text needs {} bytes", capacity, *needed);
    std::memcpy(&required("json", json), text.c_str(), *needed);
  });
}
