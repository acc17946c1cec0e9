// From settings to a context: the loader's choice, and the fallback to the CPU.
#include <atomic>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/runtime/context.hpp"
#include "loader/choice.hpp"

namespace kernlet {
namespace {

std::unique_ptr<Context> open_cpu(const Settings& settings) {
  return std::make_unique<Context>(settings, make_host_device(),
                                   [&] { return std::make_unique<Backend>(cpu::configure(settings)); });
}

// The best plugin that opens. A record cannot foresee everything, such as a driver that rejects the code.
std::unique_ptr<Backend> open_plugin(std::vector<PluginFile>& files, const Choice& choice, const Gpu& gpu,
                                     const Settings& settings) {
  std::vector<std::string> failures;
  for (const size_t index : choice.ranking) {
    try {
      auto backend = std::make_unique<Backend>(files[index], gpu, settings.multiprocessors);
      for (const std::string& failure : failures) log(KL_LOG_WARN, failure);
      log(KL_LOG_INFO, format("{} uses {}", gpu_label(gpu), files[index].path));
      return backend;
    } catch (const Error& error) {
      failures.push_back(format("{} cannot be used: {}", files[index].path, error.what()));
    }
  }
  throw Error(KL_NO_BACKEND, join(failures, "; "));
}

std::unique_ptr<Context> open_gpu(const Gpu& gpu, const Settings& settings) try {
  std::vector<PluginFile> files = find_plugins(settings);
  const Choice choice = choose_plugin(files, gpu, Driver::get().version(), settings);
  if (choice.ranking.empty()) throw Error(KL_NO_BACKEND, choice.advice);
  return std::make_unique<Context>(settings, make_cuda_device(gpu),
                                   [&] { return open_plugin(files, choice, gpu, settings); });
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
    if (!settings.plugin.empty())
      fail(error.status(), "the plugin \"{}\" was asked for. {}", settings.plugin, error.what());
    static std::atomic<bool> warned = false;
    const bool warn = !Driver::get().has_no_gpu() && !warned.exchange(true);
    log(warn ? KL_LOG_WARN : KL_LOG_INFO, format("using the CPU: {}", error.what()));
    return open_cpu(settings);
  }
}

}  // namespace kernlet
