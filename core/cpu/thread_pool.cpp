#include "core/cpu/thread_pool.hpp"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/base/fork.hpp"
#include "core/base/log.hpp"
#include "core/formats/numbers.hpp"

namespace kernlet::cpu {
namespace {

// Waking a thread takes longer than many a product. So one looks for a moment before it sleeps, and gives way to
// any other that is ready meanwhile.
template <class Condition>
bool holds_soon(const Condition& holds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::yield();
  }
  return true;
}

struct Loop {
  const WorkerTask& task;
  int64_t count;
  int64_t grain;
  std::atomic<int64_t> next = 0;
  int64_t helpers_wanted = 0;  // This and `helpers_inside` change under the pool's mutex.
  std::atomic<int> helpers_inside = 0;

  void work(int worker) {
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      task(worker, begin, std::min(begin + grain, count));
    }
    std::fesetenv(&saved);
  }
};

class Pool {
 public:
  void run(Loop& loop) {
    std::unique_lock lock(mutex_);
    grow(loop.helpers_wanted);
    open_loops_.push_back(&loop);
    lock.unlock();
    ++arrivals_;
    work_arrived_.notify_all();
    loop.work(0);
    take(lock);
    std::erase(open_loops_, &loop);
    lock.unlock();
    const auto is_done = [&] { return loop.helpers_inside == 0; };
    if (holds_soon(is_done)) return;
    lock.lock();
    helper_left_.wait(lock, is_done);
  }

 private:
  static void take(std::unique_lock<std::mutex>& lock) {
    if (!holds_soon([&] { return lock.try_lock(); })) lock.lock();
  }

  void grow(int64_t wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      log(KL_LOG_INFO, "the system refused another thread; going on with fewer");
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      for (bool is_busy = true; is_busy && open_loops_.empty(); take(lock)) {
        const uint64_t seen = arrivals_;
        lock.unlock();
        is_busy = holds_soon([&] { return arrivals_ != seen; });
      }
      work_arrived_.wait(lock, [&] { return !open_loops_.empty(); });
      Loop& loop = *open_loops_.front();
      const auto worker = static_cast<int>(loop.helpers_wanted);
      if (--loop.helpers_wanted == 0) std::erase(open_loops_, &loop);
      ++loop.helpers_inside;
      lock.unlock();
      loop.work(worker);
      take(lock);
      if (--loop.helpers_inside == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable helper_left_;
  std::vector<Loop*> open_loops_;
  std::atomic<uint64_t> arrivals_ = 0;
  int64_t workers_ = 0;
};

// The library is linked so that it is never unloaded under the workers.
Pool& process_pool() {
  return made_once([] { return new PerProcess<Pool>; }).get();
}

}  // namespace

void parallel_for(uint32_t threads, int64_t count, int64_t grain, const RangeTask& task) {
  parallel_for_workers(threads, count, grain, [&](int /*worker*/, int64_t begin, int64_t end) { task(begin, end); });
}

void parallel_for_workers(uint32_t threads, int64_t count, int64_t grain, const WorkerTask& task) {
  Loop loop{.task = task, .count = count, .grain = grain};
  loop.helpers_wanted = std::min<int64_t>(threads, divide_up(count, grain)) - 1;
  if (loop.helpers_wanted > 0) {
    process_pool().run(loop);
  } else {
    loop.work(0);
  }
}

}  // namespace kernlet::cpu
