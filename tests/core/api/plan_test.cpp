// Plans, on the CPU for their results and on the fake driver for swaps. The selftest runs every operation from one.
#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/check/optimizer_data.hpp"
#include "core/check/selftest/planned.hpp"
#include "core/client/compression.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

nlohmann::json description_of(const kl::Plan& plan) {
  return nlohmann::json::parse(text_from([&](char* json, uint64_t capacity, uint64_t* needed) {
    return kl_plan_describe(plan.get(), json, capacity, needed);
  }));
}

// y[4, 32] = x[4, 64] times NF4 weights, planned without any address.
struct PlannedLayer {
  [[nodiscard]] kl::Plan plan(const kl_plan_options* forced = nullptr) const {
    const kl_tensor x = context.on_device(input.tensor());
    const kl_tensor y = context.on_device(output.tensor());
    const kl_quantized w = describe_quantized(context.on_device(host_tensor(nullptr, KL_F32, {32, 64})), {});
    kl_plan* made = nullptr;
    kl::check(kl_matmul_plan(context.get(), &x, &w, &y, nullptr, forced, &made));
    return kl::Plan(made);
  }

  [[nodiscard]] std::vector<void*> addresses(const void* x, const void* y) const {
    const kl_quantized w = weights.view();
    return {const_cast<void*>(x), w.parts[KL_PART_CODES].data, w.parts[KL_PART_SCALES].data, const_cast<void*>(y)};
  }

  static std::string launch(const kl::Plan& plan, const std::vector<void*>& addresses, const kl_call* call = nullptr) {
    return outcome(kl_plan_launch(plan.get(), addresses.data(), std::ssize(addresses), call));
  }

  kl::Context context = cpu_context();
  HostArray input = check::Random(1).normals(KL_F32, {4, 64});
  HostArray output{KL_F32, {4, 32}};
  HostQuantized weights =
      quantize_on_host(cpu_context().get(), check::Random(2).normals(KL_F32, {32, 64}).tensor(), {});
  Bytes wanted = multiply_on_host(cpu_context().get(), input, weights.view(), KL_F32).bytes;
};

}  // namespace

TEST_CASE_METHOD(PlannedLayer, "a plan gives the call's bytes at any alignment, with its scratch or without") {
  const kl::Plan planned = plan();
  auto call = sized<kl_call>();
  REQUIRE(kl_plan_scratch(planned.get(), &call.scratch.bytes) == KL_OK);
  Bytes scratch(call.scratch.bytes + 1);
  call.scratch.data = &scratch[1];
  call.flags = KL_CALL_NO_ALLOCATION;
  for (const kl_call* given : {static_cast<const kl_call*>(nullptr), static_cast<const kl_call*>(&call)}) {
    for (const size_t shift : {0, 4, 16, 0}) {
      Bytes x(shift);
      x.insert(x.end(), input.bytes.begin(), input.bytes.end());
      Bytes y(wanted.size());
      CHECK(launch(planned, addresses(&x[shift], y.data()), given) == "ok");
      CHECK((y == wanted));
    }
  }
  CHECK(description_of(planned)["addresses"] ==
        nlohmann::json{"x", "w.parts[KL_PART_CODES]", "w.parts[KL_PART_SCALES]", "y"});
}

TEST_CASE_METHOD(PlannedLayer, "a launch refuses what the call would refuse, after good launches too") {
  const kl::Plan planned = plan();
  const std::byte* x = input.bytes.data();
  const std::byte* y = output.bytes.data();
  Bytes scratch(1 << 20);
  auto call = sized<kl_call>();
  call.scratch = {scratch.data(), scratch.size()};
  REQUIRE(launch(planned, addresses(x, y), &call) == "ok");
  CHECK_THAT(launch(planned, addresses(nullptr, y), &call), has("invalid") && has("x has a NULL pointer"));
  CHECK_THAT(launch(planned, addresses(x, x + 32), &call), has("y is written, and overlaps x"));
  CHECK_THAT(launch(planned, addresses(x, &scratch[4096]), &call), has("call.scratch is written, and overlaps y"));
  CHECK_THAT(launch(planned, addresses(x + 1, y), &call), has("not aligned to its 4-byte elements"));
  CHECK_THAT(launch(planned, {nullptr}, &call), has("count is 1; expected 4, for x, w.parts[KL_PART_CODES]"));
  CHECK_THAT(outcome(kl_plan_launch(planned.get(), nullptr, 4, nullptr)), has("addresses is NULL"));
  CHECK_THAT(outcome(kl_plan_launch(nullptr, nullptr, 0, nullptr)), has("plan is NULL"));
  call.kernel = "matmul_reference";
  CHECK_THAT(launch(planned, addresses(x, y), &call), has("a plan is forced when it is made"));
  CHECK((output.bytes == wanted));

  const kl_tensor wrong = input.tensor();
  const kl_quantized w = weights.view();
  kl_plan* made = planned.get();
  CHECK_THAT(outcome(kl_matmul_plan(context.get(), &wrong, &w, &wrong, nullptr, nullptr, &made)),
             has("kl_matmul_plan: y has shape [4, 64]; expected [4, 32]"));
  CHECK(made == nullptr);
  CHECK_THAT(outcome(kl_matmul_plan(context.get(), nullptr, &w, &wrong, nullptr, nullptr, &made)), has("x is NULL"));
}

TEST_CASE_METHOD(PlannedLayer, "a plan takes the kernel that is forced, or says why not") {
  const auto forcing = [&](const char* kernel, const char* tile, int64_t split_k) {
    const kl_plan_options forced{sizeof(forced), 0, kernel, tile, split_k};
    return plan(&forced);
  };
  CHECK(description_of(forcing("matmul_reference", nullptr, 1))["steps"][0]["kernel"] == "matmul_reference");
  CHECK(description_of(plan())["steps"][0]["kernel"] != "matmul_reference");
  CHECK_THROWS_WITH(forcing("spmm_reference", nullptr, 0), has("plan_options.kernel is \"spmm_reference\""));
  CHECK_THROWS_WITH(forcing(nullptr, "m8_n32", 0), has("has no kernel with that tile"));
  CHECK_THROWS_WITH(forcing(nullptr, nullptr, 2), has("the cpu backend does not split"));
  CHECK_THROWS_WITH(forcing(nullptr, nullptr, -1), has("plan_options.split_k is -1"));
}

TEST_CASE_METHOD(PlannedLayer, "threads that share a plan each get their own result") {
  const kl::Plan planned = plan();
  std::atomic<int> wrong = 0;
  const auto launch_often = [&](uint64_t seed) {
    const HostArray x = check::Random(seed).normals(KL_F32, input.shape);
    const Bytes own = multiply_on_host(context.get(), x, weights.view(), KL_F32).bytes;
    Bytes scratch(1 << 20);
    auto call = sized<kl_call>();
    call.scratch = {scratch.data(), scratch.size()};
    for (int repeat = 0; repeat < 200; ++repeat) {
      Bytes y(own.size());
      if (launch(planned, addresses(x.bytes.data(), y.data()), &call) != "ok" || y != own) ++wrong;
    }
  };
  {
    const std::jthread threads[] = {std::jthread(launch_often, 3), std::jthread(launch_often, 4),
                                    std::jthread(launch_often, 5)};
  }
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(PlannedLayer, "a plan follows a swap, unless it was forced") {
  const Folder folder;
  write_file(folder / "kernlet-sm89.so", stub_plugin("sm89", "8.9"));
  write_file(folder / "kernlet-sm80.so", stub_plugin("sm80", "8.0+"));
  write_file(folder / "kernlet-lame.so", stub_plugin("lame", "8.0+", "test=no_matmul\n"));
  context = create_context({.device = formatted("cuda:{}", fake::kL4), .plugin_path = folder.path()});
  const kl_plan_options unsplit{sizeof(unsplit), 0, nullptr, nullptr, 1};
  const kl::Plan free = plan();
  const kl::Plan forced = plan(&unsplit);
  const kl::Memory memory = kl::allocate(context, KL_CUDA, 8192);
  const std::vector<void*> on_device = {memory.get(), advance(memory.get(), 2048), advance(memory.get(), 4096),
                                        advance(memory.get(), 6144)};
  CHECK_THAT(launch(free, addresses(input.bytes.data(), output.bytes.data())), has("x must be in the memory of GPU"));

  REQUIRE(kl_context_swap(context.get(), "lame") == KL_OK);
  CHECK_THAT(launch(free, on_device), has("does not offer matmul"));
  CHECK(launch(forced, on_device) == "ok");
  CHECK(description_of(forced)["backend"] == "sm89");

  std::atomic<int> failures = 0;
  REQUIRE(kl_context_swap(context.get(), "sm80") == KL_OK);
  {
    const auto launch_often = [&](const std::stop_token& stop) {
      while (!stop.stop_requested()) failures += launch(free, on_device) == "ok" ? 0 : 1;
    };
    const std::jthread threads[] = {std::jthread(launch_often), std::jthread(launch_often)};
    for (int i = 0; i < 40; ++i) failures += kl_context_swap(context.get(), i % 2 == 0 ? "sm89" : "sm80");
  }
  CHECK(failures == 0);
  CHECK(description_of(free)["backend"] == "sm80");
}

TEST_CASE("an optimizer's plan takes each step's numbers") {
  const kl::Context context = cpu_context();
  check::Random random(1);
  const check::HostParameter called(random, KL_BF16, 1000, KL_RULE_ADAMW);
  check::Random same(1);
  const check::HostParameter launched(same, KL_BF16, 1000, KL_RULE_ADAMW);
  const kl_parameter called_view = called.view();
  const kl_parameter launched_view = launched.view();
  kl_optimize_options options = check::usual_options(KL_RULE_ADAMW);
  kl_plan* made = nullptr;
  REQUIRE(kl_optimize_plan(context.get(), 1, &launched_view, &options, nullptr, &made) == KL_OK);
  const kl::Plan plan(made);
  check::Addresses addresses;
  addresses.add(std::span(&launched_view, 1));
  const auto launch = [&](const kl_call* call) {
    return outcome(kl_optimize_launch(plan.get(), addresses.all.data(), std::ssize(addresses.all), &options, call));
  };
  auto watched = sized<kl_call>();  // With progress, the launch runs the whole operation.
  watched.progress = [](void*, int64_t, int64_t) { return 0; };
  for (options.step = 1; options.step < 6; ++options.step, options.learning_rate *= 2) {
    REQUIRE(kl_optimize(context.get(), 1, &called_view, &options, nullptr) == KL_OK);
    REQUIRE(launch(options.step % 2 == 0 ? &watched : nullptr) == "ok");
  }
  for (size_t role = 0; role < called.arrays.size(); ++role)
    CHECK((launched.arrays[role].bytes == called.arrays[role].bytes));

  options.step = 0;
  CHECK_THAT(launch(nullptr), has("the first step is 1"));
  options.rule = KL_RULE_LION;
  CHECK_THAT(launch(nullptr), has("expected the plan's"));
  CHECK_THAT(outcome(kl_optimize_launch(PlannedLayer().plan().get(), nullptr, 0, &options, nullptr)),
             has("plan is from kl_matmul_plan"));
}

TEST_CASE("a plan keeps its own copy of the ranges to decode") {
  const kl::Context context = cpu_context();
  const HostArray values = check::Random(1).normals(KL_F32, {5000});
  const Bytes stream = compress_on_host(context.get(), values.tensor(), compress_options(0));
  const HostArray part(KL_F32, {100});
  const kl_tensor packed = byte_tensor(stream);
  const kl_tensor y = part.tensor();
  int64_t start = 1234;
  const kl_decompress_options options{sizeof(options), 0, &start, nullptr};
  kl_plan* made = nullptr;
  REQUIRE(kl_decompress_plan(context.get(), 1, &packed, &y, &options, nullptr, &made) == KL_OK);
  start = 0;
  CHECK(PlannedLayer::launch(kl::Plan(made), {packed.data, y.data}) == "ok");
  CHECK(part.at(99) == values.at(1234 + 99));
}

}  // namespace kernlet::test
