// The real plugins' host code, on the fake driver. No kernel runs here.
#include "core/check/session.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/failures.hpp"
#include "tests/support/machine.hpp"

namespace kernlet::test {
namespace {

using check::DeviceArray;
using check::DeviceQuantized;
using check::Session;

Session session_on(int gpu) {
  return Session(create_context({.device = formatted("cuda:{}", gpu), .plugin_path = KERNLET_PLUGIN_FOLDER}));
}

fake::Launch launch_of(const Session& session, int32_t dtype, const Shape& mnk, uint32_t flags = 0,
                       const std::string& kernel = "") {
  const DeviceArray x(session, dtype, {mnk[0], mnk[2]});
  const DeviceArray y(session, dtype, {mnk[0], mnk[1]});
  const DeviceQuantized w(session, host_tensor(nullptr, dtype, {mnk[1], mnk[2]}), {});
  const kl_call call = session.call(kernel, flags);
  fake::set({});
  throw_if_failed(kl_matmul(session.context(), &x.tensor, &w.view, &y.tensor, nullptr, &call));
  const auto launches = fake::observe().launches;
  REQUIRE(launches.size() == (launches.back().kernel.find("_dense_") == std::string::npos ? 1 : 2));
  return launches.back();
}

}  // namespace

TEST_CASE("every listed kernel launches within its GPU's limits, with all the GPUs in one process") {
  const int64_t objects = fake::observe().live_objects;
  const char* plugins[] = {"sm75", "sm80", "sm80", "sm89", "sm90", "sm90"};
  std::vector<Session> sessions;
  for (int gpu = 0; gpu < 6; ++gpu) {
    const Session& session = sessions.emplace_back(session_on(gpu));
    CHECK(session.description()["backend"] == plugins[gpu]);
    CHECK(outcome(kl_context_warm(session.context())) == "ok");
    for (const std::string& kernel : session.kernels("matmul")) {
      const auto named = [&](int32_t dtype) {
        return kernel.find(formatted("_{}_", dtype_name(dtype))) != std::string::npos;
      };
      const int32_t dtype = *std::ranges::find_if(std::span<const int32_t>({KL_F32, KL_F16, KL_BF16}), named);
      const fake::Launch launch = launch_of(session, dtype, {20, 5000, 512}, KL_CALL_WEIGHTS_READY, kernel);
      CHECK(launch.kernel == kernel);
      CHECK(launch.device == gpu);
    }
  }
  sessions.clear();
  CHECK(fake::observe().live_objects == objects);
  CHECK(fake::observe().highest_symbol_version == 12000);
}

TEST_CASE("sm80 takes a smaller tile on a GPU with less shared memory") {
  const Shape shape = {16, 28672, 1024};
  CHECK(launch_of(session_on(fake::kA100), KL_BF16, shape).shared_bytes > 99 * 1024);
  const fake::Launch smaller = launch_of(session_on(fake::kA10), KL_BF16, shape);
  CHECK_THAT(smaller.kernel, has("few_rows"));
  CHECK(smaller.shared_bytes <= 99 * 1024);
}

TEST_CASE("a launch is dependent only on the caller's promise, and only if the kernel waits") {
  const Session hopper = session_on(fake::kH100);
  CHECK(launch_of(hopper, KL_BF16, {1, 64, 64}, KL_CALL_WEIGHTS_READY).dependent);
  CHECK_FALSE(launch_of(hopper, KL_BF16, {1, 64, 64}).dependent);
  CHECK_FALSE(launch_of(hopper, KL_F32, {1, 64, 64}, KL_CALL_WEIGHTS_READY).dependent);
  CHECK_FALSE(launch_of(session_on(fake::kA100), KL_BF16, {1, 64, 64}, KL_CALL_WEIGHTS_READY).dependent);
}

TEST_CASE("the tensor cores take what they can, in whole waves") {
  const Session hopper = session_on(fake::kH100);
  CHECK_THAT(launch_of(hopper, KL_F16, {1, 1536, 576}).kernel, has("by64_f16_m8"));
  CHECK_THAT(launch_of(hopper, KL_BF16, {9, 64, 7392}).kernel, has("by32_bf16_m16"));
  CHECK_THAT(launch_of(hopper, KL_BF16, {1, 64, 65}).kernel, has("general"));
  CHECK(launch_of(hopper, KL_BF16, {1, 4096, 64}).blocks == 132);
  CHECK(launch_of(hopper, KL_BF16, {1, 28672, 64}).blocks == 264);
  CHECK_THAT(launch_of(hopper, KL_BF16, {96, 4096, 4096}).kernel, has("few_rows"));
  const fake::Launch tiled = launch_of(hopper, KL_BF16, {4096, 4096, 512});
  CHECK((tiled.kernel == "matmul_tiles_dense_bf16_m256_n128_c2" && tiled.blocks == 132));
  const Session turing = session_on(fake::kT4);
  CHECK_THAT(launch_of(turing, KL_F16, {1, 64, 64}).kernel, has("few_rows"));
  CHECK_THAT(launch_of(turing, KL_F16, {97, 64, 64}).kernel, has("warp_tiles"));
  CHECK_THAT(launch_of(turing, KL_BF16, {1, 64, 64}).kernel, has("general"));
}

TEST_CASE("other formats are multiplied by panels, within the scratch") {
  for (const int gpu : {fake::kT4, fake::kA10, fake::kH100}) {
    const Session session = session_on(gpu);
    const DeviceArray x(session, KL_BF16, {1, 4096});
    const DeviceArray y(session, KL_BF16, {1, 20000});
    for (const Encoding& encoding : {Encoding{"q6_k"}, Encoding{.format = "int4_grouped", .reordered = true}}) {
      const DeviceQuantized w(session, host_tensor(nullptr, KL_BF16, {20000, 4096}), encoding);
      uint64_t scratch = 0;
      throw_if_failed(kl_matmul_scratch(session.context(), &x.tensor, &w.view, &y.tensor, nullptr, &scratch));
      CHECK((scratch > 32'000'000 && scratch <= 64'000'000));
      fake::set({});
      throw_if_failed(kl_matmul(session.context(), &x.tensor, &w.view, &y.tensor, nullptr, nullptr));
      const auto launches = fake::observe().launches;
      REQUIRE(launches.size() == 6);
      CHECK_THAT(launches[4].kernel, has(encoding.reordered ? "dequantize_reordered" : "dequantize_q6_k"));
      CHECK_THAT(launches[5].kernel, has("dense_bf16"));
    }
    CHECK_THROWS_WITH(quantize_on_host(session.context(), HostArray(KL_F32, {256}).tensor(), {"q4_k"}),
                      has("use a cpu context"));
  }
}

TEST_CASE("the scratch of a product does not depend on where its operands are") {
  const Session session = session_on(fake::kH100);
  for (const char* format : {"nf4", "int8"}) {
    for (const int64_t tokens : {1, 200}) {
      kl_tensor x = session.on_device(host_tensor(nullptr, KL_F16, {tokens, 4104}), nullptr);
      const kl_tensor y = session.on_device(host_tensor(nullptr, KL_F16, {tokens, 9000}), nullptr);
      const kl_quantized w =
          describe_quantized(session.on_device(host_tensor(nullptr, KL_F16, {9000, 4104}), nullptr), {format});
      uint64_t aligned = 0;
      uint64_t misaligned = 0;
      throw_if_failed(kl_matmul_scratch(session.context(), &x, &w, &y, nullptr, &aligned));
      alignas(16) uint16_t values[2] = {};
      x.data = &values[1];
      throw_if_failed(kl_matmul_scratch(session.context(), &x, &w, &y, nullptr, &misaligned));
      CHECK(aligned == misaligned);
      CHECK((aligned == 0) == (w.format == KL_FORMAT_NF4 && tokens == 1));
    }
  }
}

TEST_CASE("each driver call that loading and launching makes may fail") {
  const HostQuantized weights(describe_quantized(host_tensor(nullptr, KL_F16, {64, 64}), {}));
  fail_each_driver_call([&] {
    const Session session = session_on(fake::kL4);
    quantize_on_host(session.context(), HostArray(KL_F16, {64}).tensor(), {.nested = true});
    dequantize_on_host(session.context(), weights.view(), KL_F16);
    multiply_on_host(session.context(), HostArray(KL_F16, {1, 64}), weights.view(), KL_F16);
    throw_if_failed(kl_context_swap(session.context(), "sm80"));
  });
}

TEST_CASE("a sticky error in a plugin's launch is latched") {
  const Session session = session_on(fake::kSecondSpare);
  const DeviceArray y(session, KL_F32, {64});
  const DeviceQuantized q(session, y.tensor, {});
  const auto decode = [&] { return outcome(kl_dequantize(session.context(), &q.view, &y.tensor, nullptr, nullptr)); };
  decode();
  fake::set({});
  REQUIRE(decode() == "ok");
  fake::set({.failing_call = fake::observe().calls, .failure = 719});  // The launch is the last.
  CHECK_THAT(decode(), has("device lost") && has("(719)"));
  fake::set({});
  CHECK_THAT(decode(), has("device lost") && has("(719)"));
}

TEST_CASE("doctor --check fails where no kernel gives the right answer") {
  const Machine machine("gpus=9.0,7.5");
  machine.install("kernlet-sm90.so", read_file(KERNLET_PLUGIN_FOLDER "/kernlet-sm90.so"));
  const Finished finished = machine.run("doctor --check");
  CHECK(finished.code == 1);
  CHECK_THAT(finished.out, has("check: y[0, 0] is 0") && has("install the package kernlet-sm75"));
  CHECK_THAT(finished.err, has("2 of 2 GPUs failed the check"));
}

TEST_CASE("code that the driver rejects is found when the plugin opens") {
  const Machine machine("gpus=9.0;load=200");
  machine.install("kernlet-sm90.so", read_file(KERNLET_PLUGIN_FOLDER "/kernlet-sm90.so"));
  machine.check_refusal("the driver rejects the plugin's code", "update the NVIDIA driver");
}

}  // namespace kernlet::test
