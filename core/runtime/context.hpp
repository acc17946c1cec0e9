// A device, its backends, its memory, and what has been made through it.
#pragma once

#include <map>

#include "core/base/fork.hpp"
#include "core/runtime/memory_pool.hpp"
#include "core/runtime/providers.hpp"
#include "core/runtime/transfers.hpp"

namespace kernlet {

class Context {
 public:
  // `open_base` runs with the device entered.
  Context(Settings settings, std::unique_ptr<Device> device, const Providers::OpenBase& open_base);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Provider& base() const { return held_->providers.base(); }
  [[nodiscard]] MemoryPool& pool() const { return held_->pool.get(); }
  [[nodiscard]] Lanes& lanes() const { return held_->lanes.get(); }
  // On the device, for queued calls that bring none.
  [[nodiscard]] kl_report* report() const { return static_cast<kl_report*>(held_->report.get()); }

  // Opens it at the first use.
  const Provider& addon(std::string_view name);
  // See kl_context_swap and kl_context_warm.
  void swap_plugin(const char* plugin);
  void warm();

  void* allocate(Memory kind, int64_t bytes);
  void release(void* data);
  void* create_stream();
  void destroy_stream(void* stream);
  void synchronize(void* stream);
  // See kl_report_take.
  void take_report(kl_report& report, void* stream);
  [[nodiscard]] std::string describe() const;

 private:
  // All that must end with the device entered.
  struct Held {
    Held(Device& device, const Settings& settings, const Providers::OpenBase& open_base);

    PerProcess<MemoryPool> pool;
    PerProcess<Lanes> lanes;
    Allocation report;
    // A forked child keeps these two, so they change under hold_off_forks.
    std::map<void*, Allocation> allocations;
    std::map<void*, Stream> streams;
    Providers providers;
  };

  Settings settings_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Held> held_;
};

// Chooses the device and the backend.
std::unique_ptr<Context> open_context(const Settings& settings);

void throw_if_reported(const kl_report& report);

}  // namespace kernlet
