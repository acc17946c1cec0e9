// From settings to a context: the loader's choice, the fallback to the CPU, and choosing again for a swap.
#include <algorithm>
#include <atomic>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/runtime/context.hpp"
#include "core/runtime/host_device.hpp"
#include "loader/choice.hpp"

namespace kernlet {
namespace {

std::unique_ptr<Context> open_cpu(const Settings& settings) {
  return std::make_unique<Context>(settings, std::make_unique<HostDevice>(),
                                   [&](Context::Backends& backends) -> const Backend& {
                                     return *backends.emplace_back(std::make_unique<Backend>(cpu::configure(settings)));
                                   });
}

enum class Warm : uint8_t { kLater, kNow };

// The plugins that are installed now, ranked for one GPU.
class Candidates {
 public:
  Candidates(const Gpu& gpu, const Settings& settings)
      : gpu_(gpu),
        settings_(settings),
        files_(find_plugins(settings)),
        choice_(choose_plugin(files_, gpu, Driver::get().version(), settings)) {
    if (choice_.ranking.empty()) throw Error(KL_NO_BACKEND, choice_.advice);
  }

  // The best that opens. A record cannot foresee everything, such as a driver that rejects the code.
  const Backend& open_best(Context::Backends& backends, Warm warm) {
    std::vector<std::string> failures;
    for (const size_t index : choice_.ranking) {
      try {
        const Backend& backend = open(files_[index], backends, warm);
        for (const std::string& failure : failures) log(KL_LOG_WARN, failure);
        log(KL_LOG_INFO, formatted("{} uses {}", gpu_label(gpu_), files_[index].path));
        return backend;
      } catch (const Error& error) {
        if (error.status() == KL_DEVICE_LOST) throw;
        failures.push_back(formatted("{} cannot be used: {}", files_[index].path, error.what()));
      }
    }
    throw Error(KL_NO_BACKEND, join(failures, "; "));
  }

 private:
  const Backend& open(PluginFile& file, Context::Backends& backends, Warm warm) const {
    const auto known = std::ranges::find_if(backends, [&](const auto& each) {
      return each->name() == file.record.name && each->build() == file.record.build;
    });
    auto fresh = known == backends.end() ? std::make_unique<Backend>(file, gpu_, settings_) : nullptr;
    const Backend& backend = fresh ? *fresh : **known;
    if (warm == Warm::kNow) backend.warm();
    if (fresh) backends.push_back(std::move(fresh));
    return backend;
  }

  const Gpu& gpu_;
  const Settings& settings_;
  std::vector<PluginFile> files_;
  Choice choice_;
};

std::unique_ptr<Context> open_gpu(const Gpu& gpu, const Settings& settings) try {
  Candidates candidates(gpu, settings);
  return std::make_unique<Context>(settings, make_cuda_device(gpu), [&](Context::Backends& backends) -> const Backend& {
    return candidates.open_best(backends, Warm::kLater);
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

void swap_plugin(Context& context, const char* plugin) {
  if (context.device().type() == KL_CPU) {
    fail(KL_INVALID, "the context is on the CPU, which has no plugin; a new context will look for a GPU again");
  }
  Settings settings = context.settings();
  if (plugin != nullptr && *plugin != '\0') settings.plugin = plugin;
  context.switch_backend([&](Context::Backends& backends) -> const Backend& {
    return Candidates(Driver::get().gpus()[context.device().id()], settings).open_best(backends, Warm::kNow);
  });
}

}  // namespace kernlet
