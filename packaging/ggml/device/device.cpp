#include "packaging/ggml/device/device.hpp"

#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/base/text.hpp"
#include "core/client/context.hpp"
#include "packaging/ggml/host/host.hpp"

namespace kernlet::ggml {
namespace {

using Json = nlohmann::json;

constexpr const char* kAddon = "llm";

// Empty if the GPU can be used. The loader's advice names a plugin's own package, which would leave out the rest.
std::string problem_of(const Json& gpu, const Json* addon) {
  const bool has_addon = addon != nullptr && addon->at("devices").at(gpu["id"].get<size_t>())["plugin"].is_string();
  if (has_addon && gpu["plugin"].is_string()) return "";
  std::string advice = "the llm add-on is missing";
  if (gpu["plugin"].is_null()) {
    advice = gpu["advice"];
  } else if (addon != nullptr) {
    advice = addon->at("devices").at(gpu["id"].get<size_t>())["advice"];
  }
  const std::string package = gpu["package"].is_string() ? gpu["package"] : "kernlet-jit";
  return formatted("{} is not used: {}. The package kernlet-ggml{} has all that llama.cpp needs for it",
                   gpu["name"].get<std::string>(), advice, package.substr(package.rfind('-')));
}

}  // namespace

std::vector<DeviceInfo> find_devices() {
  const std::string choice = lower_case(trimmed(system::environment("KERNLET_DEVICE")));
  if (choice == "cpu") {
    kl::check(kl_addon_open(create_context({.device = choice}).get(), kAddon, nullptr));
    return {{choice, "kernlet's CPU reference"}};
  }
  const Json system = Json::parse(describe(nullptr, "system"));
  if (system["driver"]["error"].is_string()) fail(KL_NO_BACKEND, "{}", system["driver"]["error"].get<std::string>());
  const Json* addon = nullptr;
  for (const Json& each : system["addons"]) {
    if (each["name"] == kAddon) addon = &each;
  }
  if (addon != nullptr && addon->at("problem").is_string())
    fail(KL_NO_BACKEND, "{}", addon->at("problem").get<std::string>());

  const bool takes_all = choice.empty() || choice == "auto" || choice == "cuda";
  std::vector<DeviceInfo> devices;
  std::vector<std::string> problems;
  for (const Json& gpu : system["devices"]) {
    const std::string own = formatted("cuda:{}", gpu["id"].get<int>());
    if (!takes_all && choice != own) continue;
    if (std::string problem = problem_of(gpu, addon); !problem.empty()) {
      problems.push_back(std::move(problem));
      continue;
    }
    // A twin has its own architecture's instructions, whatever the GPU.
    const std::string plugin = gpu["plugin"];
    const bool has_fast_bf16 = std::stod(gpu["compute_capability"].get<std::string>()) >= 8 &&
                               !plugin.starts_with("sm6") && !plugin.starts_with("sm7");
    devices.push_back({own, gpu["name"], gpu["pci_address"], has_fast_bf16});
  }
  if (devices.empty() && problems.empty())
    fail(KL_NO_BACKEND, "KERNLET_DEVICE is \"{}\"; expected auto, cpu, cuda, or cuda:N for one of the {} GPUs",
         printable(choice), system["devices"].size());
  if (devices.empty()) fail(KL_NO_BACKEND, "{}", problems[0]);
  for (const std::string& problem : problems) log_error(problem);
  return devices;
}

OwnedEvent::OwnedEvent(const kl::Context& context) : context_(context) {
  kl::check(kl_event_create(context.get(), &event_));
}

void* OwnedEvent::record(void* stream) const {
  kl::check(kl_event_record(context_.get(), event_, stream));
  return event_;
}

Device::Opened::Opened(const std::string& choice)
    : context(create_context({.device = choice})), stream(kl::make_stream(context)), event(context) {
  kl::check(kl_addon_open(context.get(), kAddon, nullptr));
}

Device::Opened& Device::opened() {
  if (opened_ == nullptr) {
    const std::lock_guard lock(opening_);
    if (opened_ == nullptr) opened_ = new Opened(info_.choice);
  }
  return *opened_;
}

// A token's inputs are several small uploads, and waiting for each would cost more than a layer's small kernels. The
// driver takes a copy of pageable memory at once, but reads pinned memory later, so they pass through this thread's.
void Device::upload(const void* from, void* to, size_t bytes) {
  constexpr size_t kMostUnwaited = 64 << 10;
  if (bytes > kMostUnwaited || !is_gpu()) return copy(from, to, bytes);
  thread_local std::vector<std::byte> pageable;
  pageable.assign(static_cast<const std::byte*>(from), static_cast<const std::byte*>(from) + bytes);
  kl::check(kl_queue_copy(context().get(), pageable.data(), to, bytes, opened().stream.get()));
  ++uploads_;
}

void Device::copy(const void* from, void* to, size_t bytes) {
  kl::check(kl_queue_copy(context().get(), from, to, bytes, opened().stream.get()));
  finish_uploads();
}

void Device::fill(uint8_t value, void* to, size_t bytes) {
  kl::check(kl_queue_fill(context().get(), value, to, bytes, opened().stream.get()));
  finish_uploads();
}

// Another thread may record the event again meanwhile, which only makes it later.
void Device::finish_uploads() {
  opened().event.record(opened().stream.get());
  opened().event.synchronize();
}

void Device::order_after_uploads(void* stream, uint64_t& seen) {
  if (const uint64_t now = uploads_; std::exchange(seen, now) != now)
    kl::check(kl_queue_wait(context().get(), opened().event.record(opened().stream.get()), stream));
}

void Device::note_failure(const std::string& reason) noexcept {
  if (!has_failed_.exchange(true)) log_error(reason);
}

}  // namespace kernlet::ggml
