#include "core/cpu/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/base/log.hpp"
#include "core/formats/numbers.hpp"

namespace kernlet::cpu {
namespace {

struct Loop {
  const RangeTask& task;
  int64_t count;
  int64_t grain;
  std::atomic<int64_t> next = 0;
  int64_t helpers_wanted = 0;  // This and `helpers_inside` are guarded by the pool's mutex.
  int helpers_inside = 0;

  void work() {
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      task(begin, std::min(begin + grain, count));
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
    work_arrived_.notify_all();
    loop.work();
    lock.lock();
    std::erase(open_loops_, &loop);
    helper_left_.wait(lock, [&] { return loop.helpers_inside == 0; });
  }

 private:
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
      work_arrived_.wait(lock, [&] { return !open_loops_.empty(); });
      Loop& loop = *open_loops_.front();
      if (--loop.helpers_wanted == 0) std::erase(open_loops_, &loop);
      ++loop.helpers_inside;
      lock.unlock();
      loop.work();
      lock.lock();
      if (--loop.helpers_inside == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable helper_left_;
  std::vector<Loop*> open_loops_;
  int64_t workers_ = 0;
};

// Never destroyed, and the library is linked so that it is never unloaded under the workers. A forked child has none
// of them, and perhaps a locked mutex, so it gets a new pool in the same place.
Pool& process_pool() {
  static Pool* const pool = [] {
#ifndef _WIN32
    pthread_atfork(nullptr, nullptr, [] { new (&process_pool()) Pool; });
#endif
    return new Pool;
  }();
  return *pool;
}

}  // namespace

void parallel_for(uint32_t threads, int64_t count, int64_t grain, const RangeTask& task) {
  Loop loop{.task = task, .count = count, .grain = grain};
  loop.helpers_wanted = std::min<int64_t>(threads, divide_up(count, grain)) - 1;
  if (loop.helpers_wanted > 0) {
    process_pool().run(loop);
  } else {
    loop.work();
  }
}

}  // namespace kernlet::cpu
