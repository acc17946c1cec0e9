// The real plugins' host code, on the fake driver. No kernel runs here.
#include "tests/fake_driver/fake.hpp"
#include "tests/plugins/sessions.hpp"
#include "tests/support/failures.hpp"
#include "tests/support/machine.hpp"

namespace kernlet::test {
namespace {

using check::DeviceArray;
using check::DeviceQuantized;
using check::Session;

}  // namespace

TEST_CASE("each driver call that loading and launching makes may fail") {
  const HostQuantized weights(describe_quantized(host_tensor(nullptr, KL_F16, {64, 64}), {}));
  fail_each_driver_call([&] {
    const kl::Context context = create_context(choice_of(fake::kL4));
    const kl::Stream stream = kl::make_stream(context);
    quantize_on_host(context.get(), HostArray(KL_F16, {64}).tensor(), {.nested = true});
    dequantize_on_host(context.get(), weights.view(), KL_F16);
    multiply_on_host(context.get(), HostArray(KL_F16, {1, 64}), weights.view(), KL_F16);
    kl::check(kl_context_swap(context.get(), "sm80"));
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

TEST_CASE("a report from a GPU that gives wrong results is written, and says so") {
  const Machine machine("gpus=8.6d;sms=82;gbps=936");
  machine.install("kernlet-sm80.so", read_file(KERNLET_PLUGIN_FOLDER "/kernlet-sm80.so"));
  const Folder folder;
  CHECK(machine.run("bench optimize --memory-limit 32MiB --report " + folder / "page").code == 1);
  CHECK_THAT(read_file(folder / "page"), has("Fake 8.6 (plugin sm80)") &&
                                             has("82 multiprocessors at 1590 MHz, 936 GB/s") && has("watchdog") &&
                                             has("FAILED") && has("Quick selftest") && !has(machine.plugins().path()));
}

TEST_CASE("code that the driver rejects is found when the plugin opens") {
  const Machine machine("gpus=9.0;load=200");
  machine.install("kernlet-sm90.so", read_file(KERNLET_PLUGIN_FOLDER "/kernlet-sm90.so"));
  machine.check_refusal("the driver rejects the plugin's code", "update the NVIDIA driver");
}

}  // namespace kernlet::test
