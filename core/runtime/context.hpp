// A device, its backends, its memory, and what has been made through it.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "core/base/fork.hpp"
#include "core/runtime/backend.hpp"
#include "core/runtime/memory_pool.hpp"
#include "core/runtime/transfers.hpp"

namespace kernlet {

class Context {
 public:
  // Every backend that has served the context. Running calls and captured graphs may still use any of them.
  using Backends = std::vector<std::unique_ptr<Backend>>;
  // Gives one of the backends, after adding it if it is new. It runs with the device entered.
  using ChooseBackend = std::function<const Backend&(Backends&)>;

  Context(Settings settings, std::unique_ptr<Device> device, const ChooseBackend& choose);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Backend& backend() const { return *backend_.load(std::memory_order_acquire); }
  [[nodiscard]] MemoryPool& pool() const { return held_->pool.get(); }
  [[nodiscard]] Lanes& lanes() const { return held_->lanes.get(); }
  // On the device, for queued calls that bring none.
  [[nodiscard]] kl_report* report() const { return static_cast<kl_report*>(held_->report.get()); }

  // If `choose` throws, nothing changes.
  void switch_backend(const ChooseBackend& choose);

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
    Held(Device& device, const Settings& settings);

    Backends backends;
    PerProcess<MemoryPool> pool;
    PerProcess<Lanes> lanes;
    Allocation report;
    // A forked child keeps these two, so they change under hold_off_forks.
    std::map<void*, Allocation> allocations;
    std::map<void*, Stream> streams;
  };

  Settings settings_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Held> held_;
  std::atomic<const Backend*> backend_;
  std::mutex switching_;
};

// Chooses the device and the backend.
std::unique_ptr<Context> open_context(const Settings& settings);

// See kl_context_swap.
void swap_plugin(Context& context, const char* plugin);

void throw_if_reported(const kl_report& report);

}  // namespace kernlet
