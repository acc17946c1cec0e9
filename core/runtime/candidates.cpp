#include "core/runtime/candidates.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"

namespace kernlet {

Candidates::Candidates(const Gpu& gpu, const Settings& settings, const PluginRequest& request)
    : gpu_(gpu),
      settings_(settings),
      files_(find_plugins(request)),
      choice_(choose_plugin(files_, gpu, Driver::get().version(), request)) {
  if (choice_.ranking.empty()) throw Error(KL_NO_BACKEND, choice_.advice);
}

const Backend& Candidates::open_best(Providers::Backends& backends, Load load) {
  std::vector<std::string> failures;
  for (const size_t index : choice_.ranking) {
    try {
      const Backend& backend = open(files_[index], backends, load);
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

const Backend& Candidates::open(PluginFile& file, Providers::Backends& backends, Load load) const {
  const auto known = std::ranges::find_if(backends, [&](const auto& each) {
    return each->name() == file.record.name && each->build() == file.record.build;
  });
  auto fresh = known == backends.end() ? std::make_unique<Backend>(file, gpu_, settings_) : nullptr;
  const Backend& backend = fresh ? *fresh : **known;
  if (load == Load::kNow) backend.load(Backend::kEveryKernel);
  if (fresh) backends.push_back(std::move(fresh));
  return backend;
}

}  // namespace kernlet
