#include <malloc.h>

#include <atomic>
#include <future>
#include <thread>

#include "core/check/bench/timer.hpp"
#include "core/check/cuda_client.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {
namespace {

constexpr int kThreads = 8;
constexpr int kSwaps = 1000;
constexpr int64_t kSwapRows = 64;
constexpr int64_t kSwapColumns = 512;
constexpr int64_t kSwapTokens = 2;

// One thread's work: quantize a layer, multiply by it, and check the product.
class Caller {
 public:
  Caller(const Session& session, uint64_t seed)
      : session_(session),
        weights_(Random(seed).normals(KL_F16, {kSwapRows, kSwapColumns})),
        input_(Random(~seed).normals(KL_F16, {kSwapTokens, kSwapColumns})),
        exact_(input_, decoded(weights_), nullptr),
        dense_(session, weights_),
        q_(session, dense_.tensor, {.nested = true}),
        x_(session, input_),
        y_(session, KL_F32, {kSwapTokens, kSwapRows}),
        stream_(kl::make_stream(session.owner())),
        call_(session.call()) {
    call_.stream = stream_.get();
  }

  [[nodiscard]] void* stream() const { return call_.stream; }

  void queue() const {
    kl::check(kl_quantize(session_.context(), &dense_.tensor, &q_.view, nullptr, &call_));
    kl::check(kl_matmul(session_.context(), &x_.tensor, &q_.view, &y_.tensor, nullptr, &call_));
  }

  // Clears y, runs `work`, and checks y.
  void check(const std::function<void()>& work) const {
    const HostArray result(KL_F32, {kSwapTokens, kSwapRows});
    const kl_tensor on_host = result.tensor();
    kl::check(kl_copy(session_.context(), &on_host, &y_.tensor, &call_));
    work();
    kl::check(kl_copy(session_.context(), &y_.tensor, &on_host, &call_));
    exact_.expect_close(result);
  }

 private:
  static HostArray decoded(const HostArray& weights) {
    const kl::Context cpu = cpu_context();
    return dequantize_on_host(cpu.get(), quantize_on_host(cpu.get(), weights.tensor(), {.nested = true}).view(),
                              KL_F32);
  }

  const Session& session_;
  HostArray weights_;
  HostArray input_;
  ExactProduct exact_;
  DeviceArray dense_;
  DeviceQuantized q_;
  DeviceArray x_;
  DeviceArray y_;
  kl::Stream stream_;
  kl_call call_;
};

struct Timing {
  int64_t rounds = 0;
  double longest_round = 0;
  double longest_swap = 0;
};

// With no `other`, it only rescans, which gives the timing of the same load with no change of plugin.
Timing under_load(const Session& session, const std::vector<Caller>& callers, int swaps, const char* other) {
  std::atomic<bool> stop = false;
  std::vector<std::future<Timing>> threads;
  threads.reserve(callers.size());
  for (const Caller& caller : callers) {
    threads.push_back(std::async(std::launch::async, [&] {
      Timing own;
      for (; !stop; ++own.rounds) {
        own.longest_round = std::max(own.longest_round, host_seconds([&] { caller.check([&] { caller.queue(); }); }));
      }
      return own;
    }));
  }
  Timing all;
  kl_status status = KL_OK;
  for (int swap = 0; swap < swaps && status == KL_OK; ++swap) {
    const double seconds =
        host_seconds([&] { status = kl_context_swap(session.context(), swap % 2 == 0 ? other : nullptr); });
    all.longest_swap = std::max(all.longest_swap, seconds);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  stop = true;
  kl::check(status);
  for (auto& thread : threads) {
    const Timing own = thread.get();
    all.rounds += own.rounds;
    all.longest_round = std::max(all.longest_round, own.longest_round);
  }
  return all;
}

void report(const char* what, const Timing& timing) {
  say("{}: {} checked rounds; the longest took {:.2f} ms, and the longest swap {:.2f} ms", what, timing.rounds,
      timing.longest_round * 1e3, timing.longest_swap * 1e3);
}

}  // namespace

void swap_trial(const std::string& other) {
  const Session session(create_context({.device = "cuda"}));
  kl::check(kl_context_warm(session.context()));
  std::vector<Caller> callers;
  callers.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) callers.emplace_back(session, thread);
  const CudaClient cuda(session.device_id());
  const auto replay = cuda.capture(callers[0].stream(), [&] { callers[0].queue(); });
  callers[0].check(replay);

  under_load(session, callers, 100, nullptr);
  report("no change of plugin", under_load(session, callers, kSwaps, nullptr));
  report("the first swaps, which load the other", under_load(session, callers, 100, other.c_str()));
  const auto in_use = [&] {
    kl::check(kl_memory_trim(session.context()));
    const struct mallinfo2 heap = mallinfo2();
    return std::pair(static_cast<int64_t>(heap.uordblks + heap.hblkhd),
                     -static_cast<int64_t>(memory_of(session.context()).free));
  };
  const auto before = in_use();
  report("1000 swaps", under_load(session, callers, kSwaps, other.c_str()));
  const auto after = in_use();
  say("growth: {} bytes of heap, {} on the device", after.first - before.first, after.second - before.second);
  // The heap's figure moves a little with the threads' caches. A leak of one backend a swap would be megabytes.
  expect(after.first - before.first < 65536 && after.second <= before.second, "memory grew");

  kl::check(kl_context_swap(session.context(), other.c_str()));
  callers[0].check(replay);
  say("the graph captured before them replays");
}

}  // namespace kernlet::check
