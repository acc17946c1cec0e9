#include <thread>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

std::string create_with(const std::function<void(kl_context_options&)>& change) {
  auto options = sized<kl_context_options>();
  options.device = "cpu";
  change(options);
  kl_context* context = nullptr;
  const kl_status status = kl_context_create(&options, &context);
  return status == KL_OK ? describe(kl::Context::adopt(context).get(), "context") : outcome(status);
}

}  // namespace

TEST_CASE("settings are checked by name, and an option wins over its variable") {
  CHECK_THAT(create_with([](auto& options) { options.device = "gpu"; }),
             has("invalid") && has("\"gpu\"; expected auto, cpu"));
  CHECK_THAT(create_with([](auto& options) { options.device = "cuda:-1"; }), has("cuda:-1"));
  CHECK_THAT(create_with([](auto& options) { options.cpu = "sse"; }), has("options.cpu is \"sse\""));
  CHECK_THAT(create_with([](auto& options) { options.cpu = "scalar"; }), has("matmul_scalar") && !has("avx2"));
  setenv("KERNLET_THREADS", "many", 1);
  CHECK_THAT(create_with([](auto&) {}), has("KERNLET_THREADS is \"many\""));
  CHECK_THAT(create_with([](auto& options) { options.threads = 3; }), has(R"("backend": "cpu")"));
  unsetenv("KERNLET_THREADS");
}

TEST_CASE("the log can be taken over, and auto warns once") {
  std::vector<std::string> lines;
  const auto keep = [](void* user, int32_t level, const char* text) {
    static_cast<std::vector<std::string>*>(user)->push_back(formatted("{} {}", level, text));
  };
  CHECK_THAT(outcome(kl_set_log("loud", nullptr, nullptr)), has("level is \"loud\""));
  REQUIRE(kl_set_log(nullptr, keep, &lines) == KL_OK);
  for (int i = 0; i < 2; ++i) {
    CHECK_THAT(create_with([](auto& options) {
                 options.device = nullptr;
                 options.plugin_path = "/nowhere";
               }),
               has(R"("backend": "cpu")"));
  }
  kl_set_log(nullptr, nullptr, nullptr);
  REQUIRE(lines.size() == 1);
  CHECK_THAT(lines[0], has("3 using the CPU") && has("kernlet-sm75"));
}

TEST_CASE("each thread has its own message") {
  kl_context_warm(nullptr);
  std::string other;
  std::thread([&] {
    other = kl_last_error();
    kl_free(nullptr, nullptr);
  }).join();
  CHECK(other.empty());
  CHECK(std::string(kl_last_error()) == "kl_context_warm: context is NULL");
}

TEST_CASE("describe never writes past its capacity") {
  const kl::Context context = cpu_context();
  char text[8] = "unused";
  uint64_t needed = 0;
  CHECK_THAT(outcome(kl_describe(context.get(), "context", text, sizeof(text), &needed)), has("capacity is 8"));
  CHECK(needed == describe(context.get(), "context").size() + 1);
  CHECK(std::string(text) == "unused");
  CHECK_THAT(outcome(kl_describe(context.get(), "weather", nullptr, 0, &needed)), has("topic is \"weather\""));
}

TEST_CASE("memory is freed once, by its owner") {
  const kl::Context context = cpu_context();
  void* data = nullptr;
  CHECK_THAT(outcome(kl_allocate(context.get(), KL_CUDA, 1, &data)), has("expected KL_CPU on a CPU context"));
  CHECK_THAT(outcome(kl_allocate(context.get(), KL_CPU, UINT64_MAX, &data)), has("no memory"));
  REQUIRE(kl_allocate(context.get(), KL_CPU, 1, &data) == KL_OK);
  CHECK(reinterpret_cast<uintptr_t>(data) % 256 == 0);
  CHECK_THAT(outcome(kl_free(cpu_context().get(), data)), has("did not allocate"));
  CHECK(outcome(kl_free(context.get(), data)) == "ok");
  CHECK_THAT(outcome(kl_free(context.get(), data)), has("freed already"));
  CHECK_THAT(outcome(kl_stream_destroy(context.get(), &data)), has("did not create"));
}

}  // namespace kernlet::test
