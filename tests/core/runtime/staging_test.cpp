// The runtime's cuts, checked by running the pieces on the CPU backend.
#include <cstring>

#include "core/check/fields.hpp"
#include "tests/support/small_device.hpp"

namespace kernlet::test {
namespace {

// Tests are not optimized, so == would take seconds for these.
bool are_equal(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size()) == 0;
}

HostArray product(kl_context* context, const HostArray& input, const HostQuantized& weights, const HostArray& bias,
                  const char* kernel = nullptr) {
  HostArray output(KL_F32, {input.shape[0], bias.shape[0]});
  const kl_tensor x = input.tensor();
  const kl_tensor y = output.tensor();
  const kl_quantized w = weights.view();
  auto options = sized<kl_matmul_options>();
  options.bias = bias.tensor();
  auto call = sized<kl_call>();
  call.kernel = kernel;
  kl::check(kl_matmul(context, &x, &w, &y, &options, &call));
  return output;
}

}  // namespace

TEST_CASE("work that is cut into pieces gives the same bytes") {
  const kl::Context cpu = cpu_context();
  check::Random random(1);
  for (int trial = 0; trial < 24; ++trial) {
    const Encoding encoding{"nf4", 32 << random.below(2), trial % 2 == 1};
    const Shape shape = {1000 + random.below(3000),
                         encoding.nested ? 64 * (1 + random.below(3)) : 1 + random.below(200)};
    const kl::Context small = small_context(100000 + random.below(60000));
    INFO(formatted("trial {}, shape {}", trial, shape_text(shape)));

    const HostArray values = random.normals(KL_F16, shape);
    const HostQuantized whole = quantize_on_host(cpu.get(), values.tensor(), encoding);
    CHECK_NOTHROW(check::expect_same_parts(quantize_on_host(small.get(), values.tensor(), encoding), whole));
    CHECK((dequantize_on_host(small.get(), whole.view(), KL_F16).bytes ==
           dequantize_on_host(cpu.get(), whole.view(), KL_F16).bytes));
    const HostArray input = random.normals(KL_F32, {1 + random.below(150), shape[1]});
    const HostArray bias = random.normals(KL_BF16, {shape[0]});
    // The faster kernels sum in an order that depends on a piece's number of tokens.
    CHECK((product(small.get(), input, whole, bias, "matmul_reference").bytes ==
           product(cpu.get(), input, whole, bias, "matmul_reference").bytes));
    const check::ExactProduct exact(input, dequantize_on_host(cpu.get(), whole.view(), KL_F32), &bias);
    CHECK_NOTHROW(exact.expect_close(product(small.get(), input, whole, bias)));
  }
}

TEST_CASE("an operand that is much larger than the rest crosses the link once") {
  for (const auto& [tokens, rows] : {std::pair{4096, 16}, {4, 16384}, {5003, 7}, {3, 9001}}) {
    const HostArray input(KL_F32, {tokens, 256});
    const HostQuantized weights(describe_quantized(host_tensor(nullptr, KL_F32, {rows, 256}), {}));
    const kl::Context small = small_context(300000);
    SmallDevice::copied_bytes = 0;
    const HostArray output = multiply_on_host(small.get(), input, weights.view(), KL_F32);
    const auto once =
        static_cast<int64_t>(input.bytes.size() + stored_bytes(weights.description) + output.bytes.size());
    INFO(formatted("M={} N={}", tokens, rows));
    CHECK(SmallDevice::copied_bytes >= once);
    CHECK(SmallDevice::copied_bytes <= once + once / 100);
  }
}

TEST_CASE("the passes over nested scales are cut too") {
  const HostArray values = check::Random(2).normals(KL_BF16, {400001});
  const Encoding encoding{"nf4", 32, true};
  CHECK_NOTHROW(check::expect_same_parts(quantize_on_host(small_context(30000).get(), values.tensor(), encoding),
                                         quantize_on_host(cpu_context().get(), values.tensor(), encoding)));
}

TEST_CASE("large pieces give the same bytes through pinned buffers, and without them") {
  const kl::Context cpu = cpu_context();
  check::Random random(3);
  HostArray input(KL_F32, {600001, 32});
  check::repeat_into(input.bytes, random.normals(KL_F32, {100003}).bytes);
  const HostQuantized encoded = quantize_on_host(cpu.get(), input.tensor(), {});
  const HostArray decoded = dequantize_on_host(cpu.get(), encoded.view(), KL_F32);
  const HostQuantized weights = quantize_on_host(cpu.get(), random.normals(KL_F32, {9, 32}).tensor(), {});
  const kl_tensor x = input.tensor();
  const kl_quantized w = weights.view();
  // Nine columns of ten, so that rows straddle the buffers.
  const auto strided_product = [&](kl_context* context) {
    HostArray output(KL_F32, {input.shape[0], 10});
    const kl_tensor y{output.bytes.data(), KL_CPU, 0, KL_F32, 2, 1, {input.shape[0], 9}, {10, 1}};
    kl::check(kl_matmul(context, &x, &w, &y, nullptr, nullptr));
    return output.bytes;
  };
  const Bytes wanted = strided_product(cpu.get());

  for (const auto& [capacity, pins] : {std::pair{1 << 30, true}, {60 << 20, true}, {60 << 20, false}}) {
    const kl::Context small = small_context(capacity, pins);
    CHECK_NOTHROW(check::expect_same_parts(quantize_on_host(small.get(), x, {}), encoded));
    CHECK(are_equal(dequantize_on_host(small.get(), encoded.view(), KL_F32).bytes, decoded.bytes));
    CHECK(are_equal(strided_product(small.get()), wanted));
    CHECK((memory_of(small.get()).pinned > 0) == pins);
  }
}

TEST_CASE("a stream is the same however it is cut, and only its own bytes cross the link") {
  const kl::Context cpu = cpu_context();
  check::Random random(4);
  for (const int32_t dtype : check::kCompressibleTypes) {
    const HostArray values = check::mixed_field(random, dtype, 300001);
    const kl_compress_options options = compress_options(0.1);
    const Bytes wanted = compress_on_host(cpu.get(), values.tensor(), options);
    const HostArray decoded = decompress_on_host(cpu.get(), wanted);
    const kl::Context small = small_context(500000);
    const auto once = std::ssize(values.bytes) + std::ssize(wanted);
    SmallDevice::copied_bytes = 0;
    CHECK((compress_on_host(small.get(), values.tensor(), options) == wanted));
    CHECK((decompress_on_host(small.get(), wanted).bytes == decoded.bytes));
    CHECK(SmallDevice::copied_bytes <= 2 * once + once / 100);

    const HostArray part(dtype, {200000});
    REQUIRE(decompress_into(small.get(), byte_tensor(wanted), part.tensor(), 12345) == KL_OK);
    CHECK(std::equal(part.bytes.begin(), part.bytes.end(), decoded.bytes.begin() + 12345 * element_bytes(dtype)));
    const kl_compress_options relative = compress_options(1e-3, KL_COMPRESS_OF_RMS);
    CHECK((compress_on_host(small.get(), part.tensor(), relative) ==
           compress_on_host(cpu.get(), part.tensor(), relative)));
  }
}

TEST_CASE("a fault in a later piece is reported at its place in the whole") {
  HostArray values(KL_F32, {100000});
  values.set(77777, float_from_bits(kNanBits));
  CHECK_THROWS_WITH(quantize_on_host(small_context(10000).get(), values.tensor(), {}), has("element 77777 "));
}

TEST_CASE("a device without room for the smallest piece says so") {
  CHECK_THROWS_WITH(quantize_on_host(small_context(500).get(), HostArray(KL_F32, {100000}).tensor(), {}),
                    has("no room for even the smallest piece") && has("65536 bytes would do"));
}

}  // namespace kernlet::test
