#include "core/cpu/thread_pool.hpp"

#include <atomic>
#include <cfenv>
#include <thread>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

bool covers_once(uint32_t threads, int64_t count, int64_t grain) {
  std::vector<std::atomic<int>> visits(count);
  cpu::parallel_for(threads, count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  return std::ranges::all_of(visits, [](const std::atomic<int>& times) { return times == 1; });
}

}  // namespace

TEST_CASE("loops from several threads at once each cover their range") {
  std::atomic<int> faults = 0;
  {
    std::vector<std::jthread> callers;
    for (uint32_t caller = 1; caller <= 4; ++caller) {
      callers.emplace_back([&faults, caller] {
        for (int64_t count = 0; count < 300; ++count) faults += covers_once(caller + 1, count, caller) ? 0 : 1;
      });
    }
  }
  CHECK(faults == 0);
}

TEST_CASE("tasks that run at once have different workers") {
  constexpr int kThreads = 5;
  for (int64_t count = 1; count < 200; ++count) {
    std::array<std::atomic<int>, kThreads> inside{};
    std::atomic<int> faults = 0;
    cpu::parallel_for_workers(kThreads, count, 1, [&](int worker, int64_t, int64_t) {
      faults += worker >= count || inside.at(worker)++ != 0 ? 1 : 0;
      std::this_thread::yield();
      --inside.at(worker);
    });
    CHECK(faults == 0);
  }
}

TEST_CASE("a forked child gets a pool of its own") {
  REQUIRE(covers_once(4, 1000, 1));
  CHECK(holds_in_child([] {
    // It ends only if a second thread joins in.
    std::atomic<int> inside = 0;
    cpu::parallel_for(2, 2, 1, [&](int64_t, int64_t) {
      inside.fetch_add(1);
      while (inside < 2) std::this_thread::yield();
    });
    return true;
  }));
}

TEST_CASE("the encoder's bytes depend on neither the threads nor the caller's rounding mode") {
  const HostArray values = check::Random(1).normals(KL_F32, {300000});
  const auto encode = [&](uint32_t threads) {
    auto options = sized<kl_context_options>();
    options.device = "cpu";
    options.threads = threads;
    return quantize_on_host(kl::Context(&options).get(), values.tensor(), {.nested = true});
  };
  const HostQuantized usual = encode(1);
  std::fesetround(FE_UPWARD);
  const HostQuantized other = encode(5);
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  CHECK(mode == FE_UPWARD);
  CHECK_NOTHROW(check::expect_same_parts(other, usual));
}

}  // namespace kernlet::test
