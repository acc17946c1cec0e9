#include "core/runtime/backend.hpp"

#include <cstdio>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/cpu/thread_pool.hpp"
#include "loader/driver.hpp"
#include "loader/plugin_file.hpp"

namespace kernlet {
namespace {

thread_local char backend_error[2048];

}  // namespace

Backend::Backend(const cpu::Config& config, const kl_addon* addon)
    : table_(addon != nullptr ? cpu::addon_table() : cpu::backend_table()),
      name_("cpu"),
      cpu_config_(config),
      state_(&cpu_config_) {
  lend_services();
  host_.multiprocessors = config.threads;
  if (addon != nullptr) {
    addon_kernels_ = std::make_unique<cpu::AddonKernels>(*addon, host_);
    state_ = addon_kernels_.get();
  }
  list_kernels();
}

Backend::Backend(PluginFile& file, const Gpu& gpu, const Settings& settings)
    : table_(load_plugin(file)),
      name_(file.record.name),
      build_(file.record.build),
      path_(file.path),
      cache_path_(settings.cache_path),
      nvrtc_(settings.nvrtc),
      gpu_(&gpu) {
  lend_services();
  host_.driver_symbol = [](void*, const char* name, int32_t version) { return Driver::get().symbol(name, version); };
  host_.driver_status = [](void* self, int32_t result) {
    return Driver::get().status_of(*static_cast<Backend*>(self)->gpu_, result);
  };
  host_.cache_path = cache_path_.c_str();
  host_.nvrtc = nvrtc_.c_str();
  host_.multiprocessors = settings.multiprocessors != 0 ? settings.multiprocessors : gpu.multiprocessors;
  host_.shared_bytes = gpu.shared_bytes;
  host_.compute_capability = 10 * gpu.major + gpu.minor;
  host_.driver_version = Driver::get().version();
  host_.shared_bytes_per_sm = gpu.shared_bytes_per_sm;
  host_.l2_bytes = gpu.l2_bytes;
  if (gpu.clock_mhz > 0) host_.memory_bytes_per_cycle = 1e3 * gpu.memory_gb_per_s / gpu.clock_mhz / gpu.multiprocessors;
  if (file.record.provides == kBase)
    tuning_ = find_tuning({gpu.name, host_.multiprocessors, name_, build_}, settings, path_);
  host_.tuning = tuning_.entries.c_str();
  check(table_.open(&host_, &state_));
  list_kernels();
}

Backend::~Backend() {
  if (gpu_ != nullptr) table_.close(state_);
}

void Backend::lend_services() {
  host_.self = this;
  host_.log = [](void*, int32_t level, const char* text) { log(level, text); };
  host_.set_error = [](void*, const char* text) { std::snprintf(backend_error, sizeof(backend_error), "%s", text); };
  host_.parallel_for = [](void* self, int64_t count, int64_t grain, void (*body)(void*, int64_t, int64_t), void* user) {
    cpu::parallel_for(static_cast<Backend*>(self)->cpu_config_.threads, count, std::max<int64_t>(grain, 1),
                      [&](int64_t begin, int64_t end) { body(user, begin, end); });
  };
  host_.report = [](void*, kl_report* report, int32_t cause, int64_t index) {
    cpu::keep_first_fault(*report, cause, index);
  };
}

void Backend::list_kernels() {
  for (kl_kernel_info info{}; table_.describe_kernel(state_, static_cast<uint32_t>(kernels_.size()), &info) != 0;)
    kernels_.push_back(info);
}

int32_t Backend::find(const char* operation) const {
  const int32_t index = table_.find_operation(state_, operation);
  if (index < 0)
    fail(KL_UNSUPPORTED, "the {} {} does not offer {}", name_, gpu_ != nullptr ? "plugin" : "backend", operation);
  return index;
}

kl_choice Backend::choose(int32_t operation, const kl_job& job) const {
  kl_choice choice{};
  choice.split_k = 1;
  check(table_.choose(state_, operation, &job, &choice));
  return choice;
}

void Backend::run(int32_t operation, const kl_job& job, const kl_choice& choice) const {
  if (choice.kernel < kernels_.size()) log(KL_LOG_TRACE, kernels_[choice.kernel].name);
  check(table_.run(state_, operation, &job, &choice));
}

void Backend::load(int32_t kernel) const {
  if (gpu_ != nullptr) check(table_.load(state_, kernel));
}

std::string Backend::take_reason() {
  std::string reason = backend_error[0] != '\0' ? backend_error : "it failed and gave no reason";
  backend_error[0] = '\0';
  return reason;
}

void Backend::check(kl_status status) const {
  if (status == KL_OK) return;
  const std::string reason = take_reason();
  if (gpu_ == nullptr) throw Error(status, reason);
  if (status == KL_DEVICE_LOST) Driver::get().throw_if_lost(*gpu_);
  fail(status, "plugin {}: {}", name_, reason);
}

}  // namespace kernlet
