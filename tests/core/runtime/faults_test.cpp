#include "core/check/optimizer_data.hpp"
#include "core/check/selftest/planned.hpp"
#include "core/check/sparse_data.hpp"
#include "core/client/compression.hpp"
#include "tests/support/failures.hpp"

namespace kernlet::test {

using check::DeviceArray;
using check::DeviceQuantized;
using check::Session;

TEST_CASE("each driver call of each operation may fail") {
  const HostArray values(KL_F16, {256, 256});
  const HostArray large(KL_F32, {1'100'000});
  const HostQuantized weights(describe_quantized(values.tensor(), {.nested = true}));
  const Folder folder;
  const std::string plugin = write_file(folder / "stub.so", stub_plugin("stub", "9.0"));
  const auto session_within = [&](const char* limit) {
    return Session(create_context({formatted("cuda:{}", fake::kH100), limit, plugin}));
  };

  SECTION("from the host, in pieces") {
    fail_each_driver_call([&] {
      const Session session = session_within("100k");
      quantize_on_host(session.context(), values.tensor(), {.nested = true});
      dequantize_on_host(session.context(), weights.view(), KL_F16);
      multiply_on_host(session.context(), values, weights.view(), KL_F16);
    });
  }
  SECTION("the encoders of several steps, and gathering") {
    const int32_t rows[] = {255, 0};
    const kl_tensor indices = host_tensor(rows, KL_I32, {2});
    const kl_tensor y = host_tensor(values.bytes.data(), KL_F16, {2, 256});
    const kl_quantized q = weights.view();
    fail_each_driver_call([&] {
      const Session session = session_within("100k");
      quantize_on_host(session.context(), y, {"map8"});
      quantize_on_host(session.context(), y, {.format = "fp8_e4m3", .block_rows = KL_BLOCK_WHOLE});
      kl::check(kl_gather(session.context(), &q, &indices, &y, nullptr, nullptr));
    });
  }
  SECTION("the products of several steps") {
    const HostQuantized codes(describe_quantized(host_tensor(nullptr, KL_F16, {2, 64, 64}), {"int8"}));
    const HostArray output(KL_F16, {3, 64});
    const int32_t counts[] = {1, 2};
    const kl_tensor x = host_tensor(values.bytes.data(), KL_F16, output.shape);
    const kl_quantized w = codes.view();
    const kl_tensor y = output.tensor();
    auto outliers = sized<kl_matmul_options>();
    outliers.expert_rows = host_tensor(counts, KL_I32, {2});
    auto transposed = outliers;
    transposed.flags = KL_MATMUL_TRANSPOSE | KL_MATMUL_ACCUMULATE;
    outliers.x_format = KL_FORMAT_INT8;
    outliers.outlier_threshold = 6;
    fail_each_driver_call([&] {
      const Session session = session_within("100k");
      for (const auto& options : {outliers, transposed})
        kl::check(kl_matmul(session.context(), &x, &w, &y, &options, nullptr));
    });
  }
  SECTION("compressing, in pieces") {
    const kl_tensor x = host_tensor(values.bytes.data(), KL_F16, {30000});
    const Bytes stream = compress_on_host(cpu_context().get(), x, compress_options(0));
    fail_each_driver_call([&] {
      const Session session = session_within("100k");
      compress_on_host(session.context(), x, compress_options(0.1, KL_COMPRESS_OF_RANGE));
      decompress_on_host(session.context(), stream);
    });
  }
  SECTION("sparse products and attention, in pieces") {
    const HostSparse ones = convert_on_host(
        source_of(check::array_of(KL_F16, {32, 256}, check::Numbers(8192, 1)).tensor()), {.vector_length = 8});
    const HostArray output(KL_F16, {32, 256});
    const kl_sparse a = ones.view();
    kl_sparse mask = a;
    mask.values = {};
    const kl_tensor b = values.tensor();
    const kl_tensor c = output.tensor();
    const kl_tensor q = host_tensor(b.data, KL_F16, {32, 8});
    const kl_tensor k = host_tensor(b.data, KL_F16, {256, 8});
    const kl_tensor y = host_tensor(c.data, KL_F16, {32, 8});
    const kl_sparse_attention_options quantized{sizeof(quantized), 0, 0, 8, 0};
    fail_each_driver_call([&] {
      const Session session = session_within("100k");
      kl::check(kl_spmm(session.context(), &a, &b, &c, nullptr, nullptr));
      kl::check(kl_sparse_attention(session.context(), &q, &k, &k, &mask, &y, &quantized, nullptr));
    });
  }
  SECTION("an optimizer's step, in pieces") {
    check::Random random(1);
    const check::HostParameter held(random, KL_F16, 20000, KL_RULE_ADAMW);
    const kl_parameter parameter = held.view();
    const kl_optimize_options options = check::usual_options(KL_RULE_ADAMW);
    fail_each_driver_call(
        [&] { kl::check(kl_optimize(session_within("100k").context(), 1, &parameter, &options, nullptr)); });
  }
  SECTION("from a plan, on the device and from the host") {
    fail_each_driver_call([&] {
      const Session session(session_within("100k").owner(), true);
      const DeviceArray x(session, values);
      const DeviceQuantized q(session, x.tensor, {.nested = true});
      for (const kl_tensor& input : {x.tensor, values.tensor()})
        kl::check(check::queue<kl_quantize, kl_quantize_plan>(session, session.call(), &input, &q.view, nullptr));
    });
  }
  SECTION("an add-on's operation, in pieces") {
    write_file(folder / "kernlet-example.so", read_file(KERNLET_EXAMPLE_HOST_LIBRARY));
    write_file(folder / "kernlet-example-stub.so", stub_addon_plugin("stub", "9.0"));
    const kl_tensor x = host_tensor(large.bytes.data(), KL_F32, {2, 3, 20, 256});
    const kl_tensor operands[] = {x, host_tensor(values.bytes.data(), KL_F32, {256}), x};
    fail_each_driver_call(
        [&] { kl::check(kl_run(session_within("100k").context(), "example.add", 3, operands, nullptr, nullptr)); });
  }
  SECTION("through pinned buffers") {
    const HostQuantized q(describe_quantized(large.tensor(), {}));
    fail_each_driver_call([&] { dequantize_on_host(session_within("").context(), q.view(), KL_F32); });
  }
  SECTION("on the device, and the memory calls") {
    fail_each_driver_call([&] {
      const Session session = session_within("50%");
      const kl_call call = session.call();
      const DeviceArray x(session, values);
      const DeviceArray y(session, KL_F16, values.shape);
      const DeviceQuantized q(session, x.tensor, {.nested = true});
      kl::check(kl_quantize(session.context(), &x.tensor, &q.view, nullptr, &call));
      kl::check(kl_quantize(session.context(), &x.tensor, &q.view, nullptr, nullptr));
      kl::check(kl_dequantize(session.context(), &q.view, &y.tensor, nullptr, &call));
      kl::check(kl_matmul(session.context(), &x.tensor, &q.view, &y.tensor, nullptr, &call));
      session.synchronize();
      memory_of(session.context());
      kl::check(kl_memory_trim(session.context()));
    });
  }
}

TEST_CASE("a context works again after a failure that is not sticky") {
  const kl::Context context = stub_context(fake::kH100, "", "100k");
  const HostArray values(KL_F32, {100'000});
  int refused = 0;
  for (int64_t call = 1; call < 150; ++call) {
    fake::set({.failing_call = call});
    try {
      quantize_on_host(context.get(), values.tensor(), {});
    } catch (const Error&) {
      ++refused;
    }
    fake::set({});
    REQUIRE_NOTHROW(quantize_on_host(context.get(), values.tensor(), {}));
  }
  CHECK(refused > 100);
}

TEST_CASE("a sticky error is reported by every later call on that GPU, and nowhere else") {
  const int64_t objects = fake::observe().live_objects;
  {
    const kl::Context first = stub_context(fake::kSpare);
    const kl::Context second = stub_context(fake::kSpare);
    const auto check_lost = [&](kl_status status) {
      const std::string text = outcome(status);
      CHECK_THAT(text,
                 has("device lost") && has("GPU 6 ended with CUDA_ERROR_FAKE (700)") && has("restart the process"));
    };
    fake::set({.failing_call = 3, .failure = 700});
    check_lost(kl_synchronize(first.get(), nullptr));
    fake::set({});
    void* data = nullptr;
    check_lost(kl_synchronize(first.get(), nullptr));
    check_lost(kl_allocate(second.get(), KL_CUDA, 1, &data));
    check_lost(kl_context_swap(second.get(), nullptr));
    CHECK_THROWS_WITH(quantize_on_host(second.get(), HostArray(KL_F32, {64}).tensor(), {}), has("(700)"));
    CHECK_THROWS_WITH(stub_context(fake::kSpare), has("(700)"));
    CHECK(outcome(kl_synchronize(stub_context(fake::kH100).get(), nullptr)) == "ok");
    CHECK(levels_of("nf4").at(15) == 1);
  }
  CHECK(fake::observe().live_objects == objects);
}

TEST_CASE("a program may unload the core and exit with contexts alive") {
  const Folder folder;
  const std::string plugin = write_file(folder / "stub.so", stub_plugin("stub", "7.5"));
  write_file(folder / "libcuda.so.1", read_file(KERNLET_FAKE_DRIVER));
  const std::string line = formatted("LD_LIBRARY_PATH='{}' KERNLET_PLUGIN='{}' ASAN_OPTIONS=detect_leaks=0 '{}' '{}'",
                                     folder.path(), plugin, KERNLET_ABRUPT_PROGRAM, KERNLET_LIBRARY);
  CHECK(std::system(line.c_str()) == 0);
}

}  // namespace kernlet::test
