// Who serves a context's operations: its base backend and those of its add-ons, each of which a swap may replace.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>

#include "core/base/fork.hpp"
#include "core/runtime/backend.hpp"

namespace kernlet {

// The base operations, or an add-on's.
class Provider {
 public:
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const kl_addon* addon() const { return addon_; }  // Null for the base.
  [[nodiscard]] const Backend& backend() const { return *backend_.load(std::memory_order_acquire); }
  // The add-ons that are open follow the base.
  [[nodiscard]] const Provider* next() const { return next_.load(std::memory_order_acquire); }

 private:
  friend class Providers;

  std::string name_;
  std::string version_;  // Of an add-on's host library.
  const kl_addon* addon_ = nullptr;
  std::atomic<const Backend*> backend_ = nullptr;
  std::atomic<Provider*> next_ = nullptr;
};

// Calls read it without a lock. What changes it, and its end, need the device entered.
class Providers {
 public:
  // Every backend that has served the context. Running calls, plans and captured graphs may still use any of them.
  using Backends = std::vector<std::unique_ptr<Backend>>;
  // Adds a backend to them, and gives it.
  using OpenBase = std::function<const Backend&(Backends&)>;

  Providers(const Settings& settings, const OpenBase& open_base);

  [[nodiscard]] const Provider& base() const { return base_; }
  // Null unless it is open.
  [[nodiscard]] const Provider* find(std::string_view addon) const;
  const Provider& open(std::string_view addon);
  // See kl_context_swap. If it throws, no backend changes.
  void swap_plugin(const char* plugin);

 private:
  Provider& open_locked(std::string_view addon);

  const Settings& settings_;
  Backends backends_;
  Provider base_;
  std::vector<std::unique_ptr<Provider>> addons_;
  PerProcess<std::mutex> changing_;
};

}  // namespace kernlet
