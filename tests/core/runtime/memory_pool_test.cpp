// The memory limit, as the fake driver sees it.
#include <thread>

#include "core/base/settings.hpp"
#include "core/check/session.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

// The driver's peak while quantizing 40 MB from the host, above what was allocated before.
int64_t peak_of_a_job(kl_context* context, fake::Controls controls) {
  const int64_t before = fake::observe().memory_bytes;
  if (controls.memory_bytes != INT64_MAX) controls.memory_bytes += before;
  fake::set(controls);
  CHECK_NOTHROW(quantize_on_host(context, HostArray(KL_F32, {10'000'000}).tensor(), {.nested = true}));
  const int64_t peak = fake::observe().peak_memory_bytes - before;
  fake::set({});
  return peak;
}

}  // namespace

TEST_CASE("a limit is read as people write it, and anything else is refused by name") {
  const std::pair<const char*, int64_t> sizes[] = {
      {"2GiB", int64_t{2} << 30}, {"512 MB", 512'000'000}, {"1.5g", 3 << 29}, {"4096", 4096},
      {" 64kb\n", 64000},         {"100B", 100},           {"8Mi", 8 << 20}};
  for (const auto& [text, bytes] : sizes) CHECK(parse_memory_limit("it", text).bytes == bytes);
  CHECK(memory_of(stub_context(fake::kT4, "", "12.5 %").get()).limit == uint64_t{2} << 30);
  for (const char* text :
       {"abc", "-1", "0", "0%", "101%", "1.5", "1,5g", "1e9", "2 GiBs", "1.2.3g", "nan", "g", "5ib", "99999999T"}) {
    CHECK_THROWS_WITH(create_context({.device = "cpu", .memory_limit = text}),
                      has(formatted("options.memory_limit is \"{}\"", text)));
  }
}

TEST_CASE("a job stays within the limit, or within what is free") {
  for (const int64_t limit : {100'000, 1'500'000, 3'000'000, 20'000'000}) {
    const kl::Context context = stub_context(fake::kH100, "", std::to_string(limit));
    const int64_t peak = peak_of_a_job(context.get(), {});
    CHECK(peak <= limit);
    CHECK(peak > limit / 4);
    CHECK(memory_of(context.get()).peak == static_cast<uint64_t>(peak));
  }
  CHECK(peak_of_a_job(stub_context(fake::kH100).get(), {.free_bytes = 10'000'000}) <= 7'500'000);
  CHECK(peak_of_a_job(stub_context(fake::kH100).get(), {}) > 40'000'000);
}

TEST_CASE("a job goes on when the driver refuses memory that it called free") {
  const kl::Context context = stub_context(fake::kH100);
  CHECK(peak_of_a_job(context.get(), {.memory_bytes = 15'000'000, .refuses_pinning = true}) > 4'000'000);
  CHECK(memory_of(context.get()).pinned == 0);
  peak_of_a_job(context.get(), {});
  CHECK(memory_of(context.get()).pinned > 0);
}

TEST_CASE("threads share one limit, and wait for each other when the device is full") {
  constexpr int64_t kRoom = 300'000;
  const HostArray values(KL_F32, {200'000});
  for (const bool by_limit : {true, false}) {
    const check::Session session(stub_context(fake::kA10, "", by_limit ? std::to_string(kRoom) : ""));
    const check::DeviceArray x(session, KL_F16, {3'000'000});
    const check::DeviceQuantized q(session, x.tensor, {.nested = true});
    const int64_t before = fake::observe().memory_bytes;
    fake::set({.memory_bytes = by_limit ? INT64_MAX : before + kRoom});
    std::atomic<int> failures = 0;
    {
      std::vector<std::jthread> threads;
      threads.reserve(8);
      for (int thread = 0; thread < 8; ++thread) {
        threads.emplace_back([&, thread] {
          const HostQuantized on_host(describe_quantized(values.tensor(), {}));
          const kl_tensor from = thread % 2 == 0 ? x.tensor : values.tensor();
          const kl_quantized to = thread % 2 == 0 ? q.view : on_host.view();
          for (int round = 0; round < 20; ++round) {
            failures += kl_quantize(session.context(), &from, &to, nullptr, nullptr) == KL_OK ? 0 : 1;
            if (round % 7 == thread) kl_memory_trim(session.context());
          }
        });
      }
    }
    CHECK(failures == 0);
    CHECK(fake::observe().peak_memory_bytes - before <= kRoom);
    fake::set({});
  }
}

}  // namespace kernlet::test
