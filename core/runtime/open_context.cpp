// From settings to a context: the choice of GPU, and the fallback to the CPU.
#include <atomic>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/runtime/candidates.hpp"
#include "core/runtime/context.hpp"
#include "core/runtime/host_device.hpp"

namespace kernlet {
namespace {

std::unique_ptr<Context> open_cpu(const Settings& settings) {
  return std::make_unique<Context>(settings, std::make_unique<HostDevice>(),
                                   [&](Providers::Backends& backends) -> const Backend& {
                                     return *backends.emplace_back(std::make_unique<Backend>(cpu::configure(settings)));
                                   });
}

std::unique_ptr<Context> open_gpu(const Gpu& gpu, const Settings& settings) try {
  Candidates candidates(gpu, settings, request_for_base(settings));
  return std::make_unique<Context>(settings, make_cuda_device(gpu),
                                   [&](Providers::Backends& backends) -> const Backend& {
                                     return candidates.open_best(backends, Candidates::Load::kLater);
                                   });
} catch (const Error& error) {
  fail(error.status(), "{}: {}", gpu_label(gpu), error.what());
}

std::unique_ptr<Context> open_cuda(const Settings& settings) {
  const Driver& driver = Driver::get();
  if (const std::string problem = driver.problem(); !problem.empty()) throw Error(KL_NO_BACKEND, problem);
  const std::vector<Gpu>& gpus = driver.gpus();
  if (settings.device == DeviceChoice::kCuda) {
    if (settings.device_id >= std::ssize(gpus)) {
      fail(KL_NO_BACKEND, "there is no cuda:{}; the last GPU is cuda:{}", settings.device_id, gpus.size() - 1);
    }
    return open_gpu(gpus[settings.device_id], settings);
  }
  std::vector<std::string> failures;
  for (const Gpu& gpu : gpus) {
    try {
      return open_gpu(gpu, settings);
    } catch (const Error& error) {
      failures.emplace_back(error.what());
    }
  }
  throw Error(KL_NO_BACKEND, join(failures, ". "));
}

}  // namespace

std::unique_ptr<Context> open_context(const Settings& settings) {
  if (settings.device == DeviceChoice::kCpu) return open_cpu(settings);
  try {
    return open_cuda(settings);
  } catch (const Error& error) {
    if (settings.device == DeviceChoice::kCuda) throw;
    if (!settings.plugin.empty()) {
      fail(error.status(), "the plugin \"{}\" was asked for. {}", settings.plugin, error.what());
    }
    static std::atomic<bool> warned = false;
    const bool warn = !Driver::get().has_no_gpu() && !warned.exchange(true);
    log(warn ? KL_LOG_WARN : KL_LOG_INFO, formatted("using the CPU: {}", error.what()));
    return open_cpu(settings);
  }
}

}  // namespace kernlet
