#include <cmath>
#include <optional>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

// A valid product, for each test to spoil.
struct Product {
  kl::Context context = cpu_context();
  HostArray input = check::Random(1).normals(KL_F32, {2, 3, 64});
  HostArray dense = check::Random(2).normals(KL_F32, {5, 64});
  HostQuantized weights = quantize_on_host(context.get(), dense.tensor(), {.nested = true});
  HostArray output{KL_F32, {2, 3, 5}};
  kl_tensor x = input.tensor();
  kl_quantized w = weights.view();
  kl_tensor y = output.tensor();
  kl_matmul_options options = sized<kl_matmul_options>();
  kl_call call = sized<kl_call>();
  int32_t count = 6;
  std::optional<HostQuantized> codes;

  kl_tensor& use_dense() {
    w = sized<kl_quantized>();
    return w.view = dense.tensor();
  }
  kl_matmul_options& use_8_bits(const Encoding& encoding) {
    w = codes.emplace(quantize_on_host(context.get(), dense.tensor(), encoding)).view();
    options.x_format = w.format;
    return options;
  }
  kl_tensor& use_experts() {
    w.view = host_tensor(nullptr, KL_F32, {1, 5, 64});
    return options.expert_rows = host_tensor(&count, KL_I32, {1});
  }

  std::string run() { return outcome(kl_matmul(context.get(), &x, &w, &y, &options, &call)); }
};

void set_strides(kl_tensor& tensor, const Shape& strides) {
  tensor.strided = 1;
  std::ranges::copy(strides, tensor.strides);
}

}  // namespace

TEST_CASE("a bad argument is named, and nothing is written") {
  const std::pair<void (*)(Product&), const char*> cases[] = {
      {[](Product& p) { p.context = kl::Context::adopt(nullptr); }, "invalid: kl_matmul: context is NULL"},
      {[](Product& p) { p.x.data = nullptr; }, "x has a NULL pointer"},
      {[](Product& p) { p.x.data = advance(p.x.data, 2); }, "not aligned to its 4-byte elements"},
      {[](Product& p) { p.x.dtype = KL_U8; }, "x.dtype is u8; expected f32, f16 or bf16"},
      {[](Product& p) { p.y.dtype = 0; }, "y.dtype is 0x0"},
      {[](Product& p) { p.x.rank = 9; }, "x.rank is 9"},
      {[](Product& p) { p.x.rank = 0; }, "x has shape []; expected [..., 64]"},
      {[](Product& p) { p.x.shape[2] = 63; }, "x has shape [2, 3, 63]; expected [..., 64]"},
      {[](Product& p) { p.x.shape[0] = -2; }, "negative or too large"},
      {[](Product& p) { p.x.shape[0] = INT64_MAX; }, "negative or too large"},
      {[](Product& p) { p.y.shape[2] = 4; }, "y has shape [2, 3, 4]; expected [2, 3, 5]"},
      {[](Product& p) { p.x.device = 7; }, "x.device is 7"},
      {[](Product& p) { p.x.device = KL_CUDA; }, "x is marked as GPU memory, but the context is on the CPU"},
      {[](Product& p) { set_strides(p.x, {1, 2, 6}); },
       "unsupported: kl_matmul: x has shape [2, 3, 64] and strides [1, 2, 6]"},
      {[](Product& p) { set_strides(p.x, {64, 128, 1}); }, "strides [64, 128, 1]"},
      {[](Product& p) { set_strides(p.y, {0, 0, 1}); }, "y has shape [2, 3, 5] and strides"},
      {[](Product& p) { set_strides(p.x, {INT64_MAX, INT64_MAX, 1}); }, "and strides"},
      {[](Product& p) { p.y.data = advance(p.x.data, 8); }, "y is written, and overlaps x"},
      {[](Product& p) { p.y.data = p.w.parts[KL_PART_CODES].data; },
       "y is written, and overlaps w.parts[KL_PART_CODES]"},
      {[](Product& p) { p.w.size = 0; }, "w.size is 0"},
      {[](Product& p) { p.w.format = 99; }, "w.format is 99"},
      {[](Product& p) { p.w.block_size = 48; }, "w.block_size is 48"},
      {[](Product& p) { p.w.flags = 9; }, "w.flags holds 0x8"},
      {[](Product& p) { p.w.flags = 3; }, "w has zero points, which nf4 does not offer"},
      {[](Product& p) { p.w.block_rows = 2; }, "w sets block_rows, which nf4 does not offer"},
      {[](Product& p) { p.w.flags = 0; }, "w.parts[KL_PART_SCALES] is too small: it has 5 bytes and needs 20"},
      {[](Product& p) { p.w.view.rank = 1; }, "expected a matrix [N, K]"},
      {[](Product& p) { --p.w.parts[KL_PART_CODES].bytes; }, "it has 159 bytes and needs 160"},
      {[](Product& p) { p.w.parts[KL_PART_SCALE_TABLE].data = nullptr; },
       "w.parts[KL_PART_SCALE_TABLE] has a NULL pointer"},
      {[](Product& p) { p.w.parts[KL_PART_SCALE_OFFSET].data = advance(p.x.data, 1); }, "not aligned to 4 bytes"},
      {[](Product& p) { p.w.parts[9] = p.w.parts[0]; }, "w.parts[9] has 160 bytes"},
      {[](Product& p) { p.options.bias = p.dense.tensor(); }, "options.bias has shape [5, 64]; expected [5]"},
      {[](Product& p) { p.options.bias.data = p.x.data; }, "options.bias.dtype is 0x0"},
      {[](Product& p) { p.options.flags = 8; }, "options.flags holds 0x8"},
      {[](Product& p) { p.options.flags = KL_MATMUL_TRANSPOSE; },
       "expected [..., 5], since w has shape [5, 64] and is transposed"},
      {[](Product& p) { p.w.format = KL_FORMAT_DENSE; }, "w has flags or parts"},
      {[](Product& p) { p.use_dense().data = nullptr; }, "w has a NULL pointer"},
      {[](Product& p) { p.use_dense().dtype = KL_I8; }, "w.view.dtype is i8"},
      {[](Product& p) { set_strides(p.use_dense(), {1, 5}); }, "w has shape [5, 64] and strides [1, 5]"},
      {[](Product& p) { p.y.data = p.use_dense().data; }, "y is written, and overlaps w"},
      {[](Product& p) { p.options.x_format = KL_FORMAT_INT8; }, "options.x_format is int8 and w is nf4"},
      {[](Product& p) { p.use_8_bits({"int8"}).x_format = 77; }, "options.x_format is format 77 and w is int8"},
      {[](Product& p) { p.use_8_bits({"fp8_e4m3", 32}); }, "w.block_size is 32; a product of two FP8 operands"},
      {[](Product& p) { p.use_8_bits({"fp8_e4m3"}).outlier_threshold = 6; }, "options.outlier_threshold is 6"},
      {[](Product& p) { p.use_8_bits({"int8"}).outlier_threshold = -1; }, "options.outlier_threshold is -1"},
      {[](Product& p) { p.use_8_bits({"int8"}).outlier_threshold = NAN; }, "options.outlier_threshold is nan"},
      {[](Product& p) { p.use_experts() = {}; }, "expected a matrix [N, K], or options.expert_rows"},
      {[](Product& p) { p.use_experts().dtype = KL_F32; }, "options.expert_rows.dtype is f32"},
      {[](Product& p) { p.use_experts().shape[0] = 2; }, "options.expert_rows has shape [2]; expected [1]"},
      {[](Product& p) {
         p.use_experts();
         p.w.view = p.dense.tensor();
       },
       "expected [E, N, K]"},
      {[](Product& p) {
         p.use_experts();
         p.options.bias = host_tensor(p.x.data, KL_F32, {5});
       },
       "expected [1, 5]"},
      {[](Product& p) { p.call.flags = 4; }, "call.flags holds 0x4"},
      {[](Product& p) { p.call.kernel = "quantize_reference"; }, "call.kernel is \"quantize_reference\""},
      {[](Product& p) { p.call.scratch = {p.y.data, 8}; }, "call.scratch is written, and overlaps y"},
      {[](Product& p) { p.call.scratch = {nullptr, 8}; }, "call.scratch has a NULL pointer"},
      {[](Product& p) { p.call.flags = KL_CALL_NO_ALLOCATION; }, "no memory: kl_matmul: call.scratch has 0 bytes"},
  };
  const Product untouched;
  for (const auto& [spoil, message] : cases) {
    Product product;
    spoil(product);
    CHECK_THAT(product.run(), has(message));
    CHECK((product.output.bytes == untouched.output.bytes && product.input.bytes == untouched.input.bytes &&
           product.weights.parts == untouched.weights.parts));
  }
}

TEST_CASE("counts of rows that do not add up are a fault, and poison y") {
  Product p;
  p.use_experts();
  p.count = 5;
  CHECK_THAT(p.run(), has("bad data: kl_matmul: the experts' counts of rows"));
  const std::span y(reinterpret_cast<const float*>(p.output.bytes.data()), p.output.bytes.size() / sizeof(float));
  CHECK(std::ranges::all_of(y, [](float value) { return std::isnan(value); }));
}

TEST_CASE("an input that is already quantized must suit the weights") {
  Product p;
  const auto run = [&](const Encoding& input, const Encoding& weights, int32_t x_format = 0) {
    HostArray tokens = p.input;
    tokens.shape = {6, 64};
    const HostQuantized codes = quantize_on_host(p.context.get(), tokens.tensor(), input);
    const kl_quantized x = codes.view();
    const kl_tensor y = host_tensor(p.y.data, KL_F32, {6, 5});
    p.use_8_bits(weights).x_format = x_format;
    return outcome(kl_matmul_quantized(p.context.get(), &x, &p.w, &y, &p.options, nullptr));
  };
  CHECK(run({"fp8_e5m2", 96}, {"fp8_e4m3"}) == "ok");
  CHECK_THAT(run({"int8"}, {"fp8_e4m3"}), has("unsupported") && has("x is int8 and w is fp8_e4m3"));
  CHECK_THAT(run({"nf4"}, {"int8"}), has("x is nf4 and w is int8"));
  CHECK_THAT(run({"int8"}, {"int8"}, KL_FORMAT_INT8), has("x is quantized already"));
  CHECK_THAT(run({"fp8_e4m3", 32}, {"fp8_e4m3"}), has("x.block_size is 32"));
  CHECK_THAT(run({.format = "fp8_e4m3", .block_rows = 2}, {"fp8_e4m3"}), has("x.block_rows is 2"));

  p.use_8_bits({"int8"}).flags = KL_MATMUL_TRANSPOSE;
  std::swap(p.x, p.y);
  CHECK_THAT(p.run(), has("KL_MATMUL_TRANSPOSE would sum over the scales of w"));
}

TEST_CASE("quantizing x in batches gives the same bits, with the outliers of all the tokens") {
  Product p;
  // Rows of integers up to 127 are their own codes, so the sums are exact in any order. Column 1 has halves, which
  // only an outlier keeps, and only the last token makes it one.
  p.input = check::Random(1).normals(KL_F32, {60, 64});
  for (HostArray* each : {&p.input, &p.dense}) {
    for (int64_t i = 0; i < each->count(); ++i) each->set(i, i % 64 == 0 ? 127 : std::round(20 * each->at(i)));
  }
  for (int64_t token = 0; token < 60; ++token) p.input.set(64 * token + 1, token == 59 ? 256 : 0.5F);
  p.output = HostArray(KL_F32, {60, 5});
  p.x = p.input.tensor();
  p.y = p.output.tensor();
  p.use_8_bits({"int8"}).outlier_threshold = 200;
  REQUIRE(p.run() == "ok");
  CHECK(check::ExactProduct(p.input, p.dense, nullptr).relative_error(p.output) == 0);
  const Bytes whole = p.output.bytes;
  p.call.flags = KL_CALL_NO_ALLOCATION;
  // None of these holds all the codes, so each must be shared between a batch of them and the product.
  Bytes scratch(p.input.count());
  for (size_t bytes = 1300; bytes < scratch.size(); bytes += 100) {
    INFO(bytes);
    std::ranges::fill(p.output.bytes, std::byte{0});
    p.call.scratch = {scratch.data(), bytes};
    REQUIRE(p.run() == "ok");
    CHECK(p.output.bytes == whole);
  }
}

TEST_CASE("null arguments are named") {
  const Product p;
  kl_context* context = p.context.get();
  CHECK_THAT(outcome(kl_matmul(context, nullptr, &p.w, &p.y, nullptr, nullptr)), has("x is NULL"));
  CHECK_THAT(outcome(kl_matmul(context, &p.x, nullptr, &p.y, nullptr, nullptr)), has("w is NULL"));
  CHECK_THAT(outcome(kl_matmul_scratch(context, &p.x, &p.w, &p.y, nullptr, nullptr)), has("bytes is NULL"));
  CHECK_THAT(outcome(kl_quantize(context, &p.x, nullptr, nullptr, nullptr)), has("q is NULL"));
  CHECK_THAT(outcome(kl_dequantize(context, &p.w, nullptr, nullptr, nullptr)), has("y is NULL"));
  CHECK_THAT(outcome(kl_quantized_init(nullptr, "nf4")), has("q is NULL"));
  CHECK_THAT(outcome(kl_copy(context, &p.x, nullptr, nullptr)), has("to is NULL"));
  CHECK_THAT(outcome(kl_context_create(nullptr, nullptr)), has("context is NULL"));
  CHECK_THAT(outcome(kl_describe(context, nullptr, nullptr, 0, nullptr)), has("topic is NULL"));
  CHECK_THAT(outcome(kl_allocate(context, KL_CPU, 1, nullptr)), has("data is NULL"));
}

TEST_CASE("quantize and dequantize need a packed tensor of the same shape, apart from the parts") {
  Product p;
  kl_tensor dense = p.dense.tensor();
  CHECK_THAT(outcome(kl_dequantize(p.context.get(), &p.w, &p.y, nullptr, nullptr)),
             has("y has shape [2, 3, 5]; expected [5, 64]"));
  CHECK_THAT(outcome(kl_quantized_init(&p.w, "nf5")), has("format is \"nf5\"; expected nf4"));
  set_strides(dense, {1, 5});
  CHECK_THAT(outcome(kl_quantize(p.context.get(), &dense, &p.w, nullptr, nullptr)), has("expected a packed tensor"));
  set_strides(dense, {64, 1});
  CHECK(outcome(kl_quantize(p.context.get(), &dense, &p.w, nullptr, nullptr)) == "ok");
  p.w.parts[KL_PART_CODES].data = dense.data;
  CHECK_THAT(outcome(kl_quantize(p.context.get(), &dense, &p.w, nullptr, nullptr)), has("is written, and overlaps x"));
}

TEST_CASE("leading axes are tokens, and an axis of length one may have any stride") {
  Product p;
  REQUIRE(p.run() == "ok");
  HostArray tokens = p.input;
  tokens.shape = {6, 64};
  CHECK_NOTHROW(
      check::ExactProduct(tokens, dequantize_on_host(p.context.get(), p.w, KL_F32), nullptr).expect_close(p.output));

  Product every_third;
  every_third.x.shape[1] = every_third.y.shape[1] = 1;
  set_strides(every_third.x, {192, -7, 1});
  REQUIRE(every_third.run() == "ok");
  Product packed;
  packed.x = host_tensor(packed.x.data, KL_F32, {2, 64});
  packed.y = host_tensor(packed.y.data, KL_F32, {2, 5});
  for (int64_t i = 0; i < 64; ++i) packed.input.set(64 + i, p.input.at(192 + i));
  REQUIRE(packed.run() == "ok");
  for (int64_t i = 0; i < 10; ++i) CHECK(every_third.output.at(i) == packed.output.at(i));
}

TEST_CASE("structs from older and newer programs are read") {
  Product p;
  p.options.size = 8;
  p.options.bias.dtype = 12345;  // Past its size, so not read.
  CHECK(p.run() == "ok");

  struct {
    kl_call call;
    uint64_t later;
  } longer{p.call, 0};
  longer.call.size = sizeof(longer);
  CHECK(outcome(kl_matmul(p.context.get(), &p.x, &p.w, &p.y, nullptr, &longer.call)) == "ok");
  longer.later = 1;
  CHECK_THAT(outcome(kl_matmul(p.context.get(), &p.x, &p.w, &p.y, nullptr, &longer.call)),
             has("unsupported") && has("call sets a field"));
}

TEST_CASE("a scratch query needs no pointers") {
  Product p;
  p.x.data = p.y.data = nullptr;
  for (kl_buffer& part : p.w.parts) part.data = nullptr;
  uint64_t bytes = 0;
  CHECK(outcome(kl_matmul_scratch(p.context.get(), &p.x, &p.w, &p.y, nullptr, &bytes)) == "ok");
  CHECK(bytes >= p.input.bytes.size());
  const kl_tensor dense = host_tensor(nullptr, KL_F16, p.dense.shape);
  CHECK(outcome(kl_dequantize_scratch(p.context.get(), &p.w, &dense, nullptr, &bytes)) == "ok");
  CHECK(bytes == 0);
}

}  // namespace kernlet::test
