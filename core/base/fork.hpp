// State that stays sound in a forked child, which has none of the parent's other threads, but all that they held.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

namespace kernlet {

// No fork happens while one of these lives. It is one lock for the process, for short changes to what a child inherits.
std::unique_lock<std::recursive_mutex> hold_off_forks();

// The number of forks between this process and the one that loaded the library.
uint32_t fork_depth() noexcept;

// In place of a function's static, whose guard a child could inherit locked. `make` is a lambda that gives a new
// object. That is never destroyed, since a thread may call while the process ends.
template <class Make>
auto& made_once(const Make& make) {
  static constinit std::atomic<decltype(make())> made = nullptr;
  if (made.load(std::memory_order_acquire) == nullptr) {
    const auto lock = hold_off_forks();
    if (made == nullptr) made = make();
  }
  return *made.load(std::memory_order_acquire);
}

// A child gets a new T when it first asks, and abandons the parent's, which may be locked or half changed.
template <class T>
class PerProcess {
 public:
  using Make = std::function<std::unique_ptr<T>()>;

  explicit PerProcess(Make make = [] { return std::make_unique<T>(); }) : make_(std::move(make)), own_(make_()) {}
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    if (is_inherited()) std::ignore = own_.release();
  }

  T& get() {
    if (is_inherited()) renew();
    return *own_;
  }

 private:
  [[nodiscard]] bool is_inherited() const { return depth_.load(std::memory_order_acquire) != fork_depth(); }

  void renew() {
    const auto lock = hold_off_forks();
    if (!is_inherited()) return;
    std::ignore = std::exchange(own_, make_()).release();
    depth_ = fork_depth();
  }

  Make make_;
  std::unique_ptr<T> own_;
  std::atomic<uint32_t> depth_ = fork_depth();
};

}  // namespace kernlet
