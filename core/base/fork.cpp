#include "core/base/fork.hpp"

#include <pthread.h>

namespace kernlet {
namespace {

std::recursive_mutex fork_mutex;
std::atomic<uint32_t> forks_so_far = 0;

#ifndef _WIN32
// The child's thread does not own the mutex that the parent's locked, so it makes a new one.
[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { fork_mutex.lock(); }, [] { fork_mutex.unlock(); },
                 [] {
                   new (&fork_mutex) std::recursive_mutex;
                   ++forks_so_far;
                 });
}
#endif

}  // namespace

std::unique_lock<std::recursive_mutex> hold_off_forks() { return std::unique_lock(fork_mutex); }

uint32_t fork_depth() noexcept { return forks_so_far.load(std::memory_order_relaxed); }

}  // namespace kernlet
