#include "core/runtime/backend.hpp"

#include <cstdio>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/tensors.hpp"
#include "loader/driver.hpp"
#include "loader/plugin_file.hpp"

namespace kernlet {
namespace {

thread_local char backend_error[2048];

kl_host host_services() {
  auto host = sized<kl_host>();
  host.driver_symbol = [](void*, const char* name, int32_t version) { return Driver::get().symbol(name, version); };
  host.log = [](void*, int32_t level, const char* text) { log(level, text); };
  host.set_error = [](void*, const char* text) { std::snprintf(backend_error, sizeof(backend_error), "%s", text); };
  return host;
}

}  // namespace

Backend::Backend(const cpu::Config& config)
    : table_(cpu::backend_table()), name_("cpu"), cpu_config_(config), host_(host_services()) {
  host_.self = &cpu_config_;
  open();
}

Backend::Backend(PluginFile& file, const Gpu& gpu, const Settings& settings)
    : table_(load_plugin(file)),
      name_(file.record.name),
      build_(file.record.build),
      path_(file.path),
      cache_path_(settings.cache_path),
      nvrtc_(settings.nvrtc),
      host_(host_services()) {
  host_.self = const_cast<Gpu*>(&gpu);
  host_.driver_status = [](void* self, int32_t result) {
    return Driver::get().status_of(*static_cast<Gpu*>(self), result);
  };
  host_.device_id = gpu.id;
  host_.multiprocessors = settings.multiprocessors != 0 ? settings.multiprocessors : gpu.multiprocessors;
  host_.shared_bytes = gpu.shared_bytes;
  host_.compute_capability = 10 * gpu.major + gpu.minor;
  host_.driver_version = Driver::get().version();
  host_.cache_path = cache_path_.c_str();
  host_.nvrtc = nvrtc_.c_str();
  open();
}

void Backend::open() {
  check(table_.open(&host_, &state_));
  if (table_.describe_kernel == nullptr) return;
  const char* operation = "";
  while (const char* name = table_.describe_kernel(state_, static_cast<uint32_t>(kernels_.size()), &operation)) {
    kernels_.push_back({name, operation});
  }
}

const kl_operation& Backend::find(const char* operation) const {
  const kl_operation* found = table_.find_operation(state_, operation);
  if (found == nullptr) fail(KL_UNSUPPORTED, "the {} plugin does not offer {}; install a newer one", name_, operation);
  return *found;
}

kl_plan Backend::plan(const char* operation, const kl_job& job) const {
  auto plan = sized<kl_plan>();
  check(find(operation).plan(state_, &job, &plan));
  return plan;
}

void Backend::run(const char* operation, const kl_job& job, const kl_plan& plan) const {
  check(find(operation).run(state_, &job, &plan));
}

void Backend::warm() const {
  if (table_.warm != nullptr) check(table_.warm(state_, nullptr));
}

void Backend::check(kl_status status) const {
  if (status == KL_OK) return;
  const std::string reason = backend_error[0] != '\0' ? backend_error : "it failed and gave no reason";
  backend_error[0] = '\0';
  if (status == KL_DEVICE_LOST) Driver::get().throw_if_lost(*static_cast<Gpu*>(host_.self));
  fail(status, "plugin {}: {}", name_, reason);
}

}  // namespace kernlet
