#include "core/runtime/providers.hpp"

#include "core/base/error.hpp"
#include "core/runtime/candidates.hpp"
#include "core/runtime/declarations.hpp"

namespace kernlet {

Providers::Providers(const Settings& settings, const OpenBase& open_base) : settings_(settings) {
  base_.name_ = kBase;
  base_.backend_ = &open_base(backends_);
}

const Provider* Providers::find(std::string_view addon) const {
  const Provider* provider = base_.next();
  while (provider != nullptr && provider->name() != addon) provider = provider->next();
  return provider;
}

const Provider& Providers::open(std::string_view addon) {
  const std::lock_guard lock(changing_.get());
  return open_locked(addon);
}

Provider& Providers::open_locked(std::string_view addon) {
  for (const auto& each : addons_) {
    if (each->name() == addon) return *each;
  }
  const Backend& base = base_.backend();
  PluginRequest request = request_for_addon(settings_, addon, base.name(), base.path());
  PluginFile library = find_host_library(request);
  if (!library.problem.empty()) throw Error(KL_NO_BACKEND, library.problem);

  auto provider = std::make_unique<Provider>();
  provider->name_ = addon;
  provider->version_ = request.version = library.record.version;
  provider->addon_ = &load_host_library(library);
  check_declarations(library.path, *provider->addon_);
  if (base.gpu() == nullptr) {
    provider->backend_ =
        backends_.emplace_back(std::make_unique<Backend>(cpu::configure(settings_), provider->addon_)).get();
  } else {
    provider->backend_ = &Candidates(*base.gpu(), settings_, request).open_best(backends_, Candidates::Load::kLater);
  }
  Provider& last = addons_.empty() ? base_ : *addons_.back();
  last.next_.store(addons_.emplace_back(std::move(provider)).get(), std::memory_order_release);
  return *addons_.back();
}

void Providers::swap_plugin(const char* plugin) {
  const std::lock_guard lock(changing_.get());
  const Gpu* gpu = base_.backend().gpu();
  if (gpu == nullptr) {
    fail(KL_INVALID, "the context is on the CPU, which has no plugin; a new context will look for a GPU again");
  }
  const auto open_best = [&](const PluginRequest& request) {
    return &Candidates(*gpu, settings_, request).open_best(backends_, Candidates::Load::kNow);
  };
  const auto request_for = [&](const Provider& addon, const Backend& base) {
    PluginRequest request = request_for_addon(settings_, addon.name(), base.name(), base.path());
    request.version = addon.version_;
    return request;
  };

  PluginRequest request = request_for_base(settings_);
  if (plugin != nullptr && *plugin != '\0') request.named = plugin;
  if (const std::string provided = provided_by_named(request); provided != kBase) {
    Provider& addon = open_locked(provided);
    PluginRequest own = request_for(addon, base_.backend());
    own.named = request.named;
    addon.backend_.store(open_best(own), std::memory_order_release);
    return;
  }
  const Backend* base = open_best(request);
  std::vector<const Backend*> chosen;
  chosen.reserve(addons_.size());
  for (const auto& addon : addons_) chosen.push_back(open_best(request_for(*addon, *base)));
  base_.backend_.store(base, std::memory_order_release);
  for (size_t i = 0; i < addons_.size(); ++i) addons_[i]->backend_.store(chosen[i], std::memory_order_release);
}

}  // namespace kernlet
