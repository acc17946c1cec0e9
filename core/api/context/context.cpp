#include "core/api/boundary.hpp"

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
  return guarded(__func__, [&] { context_of(context).warm(); });
}

kl_status kl_report_take(kl_context* context, kl_report* report, void* stream) {
  return guarded(__func__, [&] { context_of(context).take_report(required("report", report), stream); });
}

kl_status kl_context_swap(kl_context* context, const char* plugin) {
  return guarded(__func__, [&] { context_of(context).swap_plugin(plugin); });
}
