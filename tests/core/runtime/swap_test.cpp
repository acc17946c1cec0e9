#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/check/session.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

struct Deployment {
  Folder folder;
  std::string path = write_file(folder / "kernlet-sm80.so", stub_plugin("sm80", "8.0+"));
  check::Session session{create_context({.device = formatted("cuda:{}", fake::kL4), .plugin_path = folder.path()})};
  HostQuantized weights{describe_quantized(host_tensor(nullptr, KL_F32, {64, 64}), {})};

  std::string swap(const char* plugin) const { return outcome(kl_context_swap(session.context(), plugin)); }
  [[nodiscard]] std::string description() const { return describe(session.context(), "context"); }
  void multiply() const { multiply_on_host(session.context(), HostArray(KL_F32, {1, 64}), weights.view(), KL_F32); }
};

int64_t open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

}  // namespace

TEST_CASE_METHOD(Deployment, "a rescan finds a plugin installed since") {
  write_file(folder / "kernlet-sm89.so", stub_plugin("sm89", "8.9"));
  CHECK_THAT(description(), has(R"("backend": "sm80")"));
  CHECK(swap(nullptr) == "ok");
  CHECK_THAT(description(), has(R"("backend": "sm89")"));
  CHECK(swap("sm80") == "ok");
  CHECK_THAT(description(), has(R"("backend": "sm80")"));
}

TEST_CASE_METHOD(Deployment, "a file replaced at the same path is loaded afresh") {
  SECTION("by renaming, as a package manager does") {
    std::filesystem::rename(write_file(folder / "new", stub_plugin("sm80", "8.0+", "test=no_matmul\n")), path);
  }
  SECTION("by overwriting, as cp does") {
    std::ofstream file(path, std::ios::binary | std::ios::trunc);
    CHECK_NOTHROW(multiply());
    file << stub_plugin("sm80", "8.0+", "test=no_matmul\nin=place\n");
  }
  CHECK_NOTHROW(multiply());
  CHECK(swap(nullptr) == "ok");
  CHECK_THROWS_WITH(multiply(), has("does not offer matmul"));
  write_file(path, stub_plugin("sm80", "8.0+"));
  CHECK(swap(path.c_str()) == "ok");
  CHECK_NOTHROW(multiply());
}

TEST_CASE_METHOD(Deployment, "a failed swap changes nothing") {
  const std::string before = description();
  const std::pair<std::string, const char*> cases[] = {
      {stub_plugin("next", "9.0"), "built for compute capability 9.0"},
      {stub_plugin("next", "8.9").substr(0, 3000), "cut short"},
      {stub_plugin("next", "8.9", "test=refuse\n"), "does not like this GPU"},
      {stub_plugin("next", "8.9", "test=other_abi\n"), "does not offer plugin ABI"},
      {stub_plugin("next", "8.9", "test=cold\n"), "gave no reason"}};
  for (const auto& [contents, cause] : cases) {
    write_file(folder / "kernlet-next.so", contents);
    CHECK_THAT(swap("next"), has("no backend") && has(cause));
    CHECK(description() == before);
    CHECK_NOTHROW(multiply());
  }
  CHECK_THAT(outcome(kl_context_swap(cpu_context().get(), nullptr)), has("the context is on the CPU"));
}

TEST_CASE_METHOD(Deployment, "calls go on while two threads swap, and nothing grows") {
  write_file(folder / "kernlet-sm89.so", stub_plugin("sm89", "8.9"));
  REQUIRE(swap("sm89") == "ok");
  const int64_t descriptors = open_descriptors();
  const int64_t objects = fake::observe().live_objects;
  std::atomic<int> failures = 0;
  std::atomic<int> calls = 0;
  {
    const auto call = [&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++calls) {
        try {
          multiply();
          std::ignore = description();
        } catch (const Error&) {
          ++failures;
        }
      }
    };
    const auto swap_often = [&] {
      for (int i = 0; i < 100 || calls < 200; ++i) failures += swap(i % 2 == 0 ? "sm80" : "sm89") == "ok" ? 0 : 1;
    };
    const std::jthread callers[] = {std::jthread(call), std::jthread(call), std::jthread(call), std::jthread(call)};
    const std::jthread swappers[] = {std::jthread(swap_often), std::jthread(swap_often)};
  }
  REQUIRE(kl_memory_trim(session.context()) == KL_OK);
  CHECK(failures == 0);
  CHECK(open_descriptors() == descriptors);
  CHECK(fake::observe().live_objects == objects);
}

}  // namespace kernlet::test
