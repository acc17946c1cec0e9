// Tensors whose indices pass 32 bits, and host tensors that must be cut to pass through a GPU.
#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kColumns = 64;
constexpr int64_t kRows = (int64_t{1} << 25) + 1;  // 2^31 + 64 values.
constexpr int64_t kPeriodRows = 1025;              // Odd, so that an index that wraps lands on other data.

// The first period, the last whole one, and the rest, which crosses 2^31.
template <class Check>
void for_each_window(const Check& check) {
  constexpr int64_t kTail = kRows / kPeriodRows * kPeriodRows;
  check(int64_t{0}, kPeriodRows);
  check(kTail - kPeriodRows, kPeriodRows);
  check(kTail, kRows - kTail);
}

void past_32_bits_case(Suite& suite, const Session& session, const Encoding& encoding) {
  Random random(5);
  const HostArray period = random.normals(KL_BF16, {kPeriodRows, kColumns});
  const HostQuantized encoded = quantize_on_host(suite.reference(), period.tensor(), encoding);
  const HostArray decoded = dequantize_on_host(suite.reference(), encoded.view(), KL_BF16);
  const DeviceArray dense(session, KL_BF16, {kRows, kColumns});
  const DeviceQuantized q(session, dense.tensor, encoding);
  const kl_call call = session.call();
  dense.fill(session, period);
  kl::check(kl_quantize(session.context(), &dense.tensor, &q.view, nullptr, &call));
  kl::check(kl_dequantize(session.context(), &q.view, &dense.tensor, nullptr, &call));
  for_each_window([&](int64_t first, int64_t rows) {
    const Bytes got = dense.download(session, first * kColumns, rows * kColumns).bytes;
    expect_same_bytes(formatted("the rows from {}", first), got, std::span(decoded.bytes).first(got.size()));
  });

  const int64_t last_row = kRows - 1;
  const kl_tensor index = host_tensor(&last_row, KL_I64, {});
  const HostArray row(KL_BF16, {kColumns});
  const kl_tensor row_view = row.tensor();
  kl::check(kl_gather(session.context(), &q.view, &index, &row_view, nullptr, &call));
  expect_same_bytes("the last row", row.bytes, dense.download(session, last_row * kColumns, kColumns).bytes);

  for (const int32_t dtype : {KL_F16, KL_F32}) {
    const HostArray input = random.normals(dtype, {1, kColumns});
    const DeviceArray x(session, input);
    const DeviceArray y(session, KL_F32, {1, kRows});
    kl::check(kl_matmul(session.context(), &x.tensor, &q.view, &y.tensor, nullptr, &call));
    for_each_window([&](int64_t first, int64_t rows) {
      HostArray weights = dequantize_on_host(suite.reference(), encoded.view(), KL_F32);
      weights.shape[0] = rows;
      ExactProduct(input, weights, nullptr).expect_close(y.download(session, first, rows));
    });
  }
  session.synchronize();
}

// Each call has more than the 128 MiB that are staged at once, and must give what it gives uncut.
void staged_in_pieces_case(const Session& session) {
  const Shape shape = {40001, 4160};
  const Encoding encoding{.nested = true};
  const kl_call call = session.call();
  Random random(6);
  const DeviceArray dense(session, KL_F16, shape);
  dense.fill(session, random.normals(KL_F16, {1000003}, 0.02F));
  HostArray on_host = dense.download(session, 0, element_count(shape));
  on_host.shape = shape;

  const DeviceQuantized q(session, dense.tensor, encoding);
  kl::check(kl_quantize(session.context(), &dense.tensor, &q.view, nullptr, &call));
  const HostQuantized staged = quantize_on_host(session.context(), on_host.tensor(), encoding);
  expect_same_parts(staged, q.download(session));

  const kl_quantized w = staged.view();
  kl::check(kl_dequantize(session.context(), &q.view, &dense.tensor, nullptr, &call));
  expect_same_bytes("the decoded tensor", dequantize_on_host(session.context(), w, KL_F16).bytes,
                    dense.download(session, 0, element_count(shape)).bytes);

  const HostArray input = random.normals(KL_F16, {2001, shape[1]});
  const HostArray output(KL_F32, {2001, shape[0]});
  const DeviceArray x(session, input);
  const DeviceArray y(session, output.dtype, output.shape);
  const kl_tensor host_x = input.tensor();
  const kl_tensor host_y = output.tensor();
  kl::check(kl_matmul(session.context(), &x.tensor, &q.view, &y.tensor, nullptr, &call));
  kl::check(kl_matmul(session.context(), &host_x, &w, &host_y, nullptr, &call));
  const double error = relative_error(host_y, y.download(session, 0, output.count()).tensor());
  expect(error < 1e-5, "the product differs from the uncut one by {}", error);
}

void large_output_case(Suite& suite, const Session& session, int32_t output_dtype) {
  constexpr int64_t kTokens = 32801;
  constexpr int64_t kOutputs = 65544;  // Of each. Together they pass 2^31.
  constexpr int64_t kPeriod = 7;
  Random random(7);
  const HostArray period = random.normals(KL_F16, {kPeriod, kColumns});
  const HostQuantized weights =
      quantize_on_host(suite.reference(), random.normals(KL_F32, {kOutputs, kColumns}).tensor(), {"q8_0"});
  const DeviceQuantized w(session, weights.view().view, {"q8_0"});
  const DeviceArray x(session, KL_F16, {kTokens, kColumns});
  const DeviceArray y(session, output_dtype, {kTokens, kOutputs});
  w.upload(session, weights);
  x.fill(session, period);
  const kl_call call = session.call();
  kl::check(kl_matmul(session.context(), &x.tensor, &w.view, &y.tensor, nullptr, &call));
  const ExactProduct exact(period, dequantize_on_host(suite.reference(), weights.view(), KL_F32), nullptr);
  for (const int64_t first : {int64_t{0}, (kTokens / kPeriod - 1) * kPeriod})
    exact.expect_close(y.download(session, first * kOutputs, kPeriod * kOutputs));
}

// Each needs more than the scratch holds at once: panels of rows, of columns and of experts, and batches of x.
std::vector<ProductCase> products_in_parts() {
  return {
      {.tokens = 2, .rows = 8200, .columns = 4097, .encoding = {"dense"}, .output_dtype = KL_F16},
      {.tokens = 2,
       .rows = 4160,
       .columns = 8200,
       .encoding = {"q4_0"},
       .output_dtype = KL_F16,
       .flags = KL_MATMUL_TRANSPOSE},
      {.tokens = 4,
       .rows = 2056,
       .columns = 4096,
       .encoding = {"q5_0"},
       .output_dtype = KL_F32,
       .counts = {1, 0, 2, 0, 1}},
      {.tokens = 8200, .rows = 3, .columns = 4097, .encoding = {"int4_grouped"}},
      {.tokens = 8200, .rows = 3, .columns = 4097, .encoding = {"int4_grouped"}, .counts = {5, 0, 8000, 195}},
      {.tokens = 2, .rows = 15500, .columns = 4097, .encoding = {"int8"}, .x_encoding = Encoding{"int8"}},
      {.tokens = 4000,
       .rows = 2,
       .columns = 4097,
       .encoding = {"int8"},
       .x_encoding = Encoding{"int8"},
       .threshold = 6},
      {.tokens = 4000,
       .rows = 8,
       .columns = 4104,
       .encoding = {"fp8_e4m3", 128, false, 8},
       .place = {.on_host = true},
       .counts = {700, 0, 900, 1000, 1, 1399},
       .x_encoding = Encoding{"fp8_e4m3", 128}},
  };
}

}  // namespace

void large_cases(Suite& suite, const Session& session) {
  // One format for each kernel that encodes, and for each way to multiply. The CPU has one path for all.
  for (const char* format : {"nf4", "int4_grouped", "q4_0"}) {
    suite.run(formatted("2^31 + 64 values of {}", format), [&] { past_32_bits_case(suite, session, {format}); });
    if (!session.is_gpu()) break;
  }
  if (!session.is_gpu()) return;
  suite.run("host tensors staged in pieces", [&] { staged_in_pieces_case(session); });
  for (const int32_t dtype : {KL_F16, KL_BF16})
    suite.run(formatted("an output of more than 2^31 values of {}", dtype_name(dtype)),
              [&] { large_output_case(suite, session, dtype); });
  for (const ProductCase& each : products_in_parts()) run_product_case(suite, session, each);
}

}  // namespace kernlet::check
