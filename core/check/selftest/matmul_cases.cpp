// Matmul against float64, on shapes that leave every tile ragged.
#include <cmath>

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {
namespace {

struct Case {
  int64_t tokens;
  int64_t rows;
  int64_t columns;
  int32_t block_size = 64;
  bool nested = false;
  Place place = {};
  int64_t gap = 0;           // Between the rows of x, and of y.
  int32_t output_dtype = 0;  // 0: that of x. It is also the bias's type, and only these cases have one.
  float input_size = 1;
};

constexpr Case kCases[] = {
    {0, 5, 64},
    {3, 0, 64},
    {3, 5, 0, 64, false, {}, 0, KL_F32},
    {1, 1, 1, 64, false, {.exact = true}},
    {2, 63, 65, 64, true, {}, 3, KL_F16},
    {65, 37, 67, 32, false, {.on_host = true}, 1},
    {5, 65, 63, 4096, false, {.misaligned = true, .exact = true}, 0, KL_BF16},
    {3, 40, 512, 64, true, {.misaligned = true}},
    {1, 1, 64, 64, true, {.exact = true}},
    {1, 15, 32, 32, false, {.exact = true}},
    {8, 17, 96, 64, true, {.exact = true}, 8},
    {7, 131, 576, 64, true, {.exact = true}, 0, KL_F32},
    {9, 113, 576, 128, false, {.on_host = true}, 8, KL_BF16},
    {16, 100, 1024, 32, true, {}, 16, KL_F16},
    {17, 49, 7392, 64, false, {.exact = true}},
    {1, 333, 8256, 64, false, {}, 0, KL_F32},
    {3, 41, 8256, 64, true, {.exact = true}},
    {2, 85, 4160, 4096, true},
    {63, 70, 320, 256, false, {}, 0, KL_F32, 3000},
    {4, 4481, 192, 64, true, {.exact = true}},
    {13, 15001, 64, 64, false, {}, 0, KL_F32},
    {97, 8, 8, 64, false, {.exact = true}},
    {300, 264, 200, 32, false, {.exact = true}, 8, KL_F16},
    {257, 136, 1352, 64, false, {}, 8, KL_BF16},
    {4200, 72, 72, 64, false, {.exact = true}},
    {129, 391, 136, 128, false, {.exact = true}, 0, KL_F32},
};

// Their number is no multiple of three, so the types take turns.
constexpr Case kCasesForEveryFormat[] = {
    {.tokens = 2, .rows = 3, .columns = 0, .output_dtype = KL_F32},
    {.tokens = 1, .rows = 1, .columns = 1, .place = {.exact = true}},
    {.tokens = 9, .rows = 131, .columns = 133, .place = {.misaligned = true}, .gap = 3, .output_dtype = KL_F32},
    {.tokens = 3, .rows = 37, .columns = 320, .place = {.exact = true}},
};

// Rows and blocks differ in size, so that a scale from the wrong place shows.
HostArray uneven_weights(const Case& each, Random& random) {
  HostArray weights(KL_F32, {each.rows, each.columns});
  float deviation = 1;
  for (int64_t i = 0, count = weights.count(); i < count; ++i) {
    if (i % std::max(each.block_size, 32) == 0) deviation = 0.01F * static_cast<float>(1 + random.below(4));
    weights.set(i, deviation * random.normal());
  }
  return weights;
}

void run_case(Suite& suite, const Session& session, const Case& each, const Encoding& encoding, int32_t dtype) {
  Random random(each.rows * each.columns + dtype);
  const bool has_bias = each.output_dtype != 0;
  const int32_t output_dtype = has_bias ? each.output_dtype : dtype;
  const HostArray inputs = random.normals(dtype, {each.tokens, each.columns}, each.input_size);
  const HostArray biases = random.normals(output_dtype, {each.rows});
  const HostQuantized weights = sample_weights(suite.reference(), uneven_weights(each, random), encoding, random);
  const ExactProduct exact(inputs, dequantize_on_host(suite.reference(), weights.view(), KL_F32),
                           has_bias ? &biases : nullptr);

  const GuardedArray x(session, suite.place(each.place), inputs, each.gap);
  const GuardedArray bias(session, suite.place(each.place), biases);
  const GuardedQuantized w(session, suite.place(each.place), weights);
  auto options = sized<kl_matmul_options>();
  if (has_bias) options.bias = *bias.tensor();

  std::vector<std::string> kernels = session.kernels("matmul");
  std::erase_if(kernels, [&](const std::string& kernel) {
    const bool is_table4 = encoding.format == "nf4" || encoding.format == "fp4";
    return each.tokens * each.rows == 0 || (!is_table4 && kernel.find("_table4_") != std::string::npos);
  });
  const std::string name = formatted("matmul of {} by {} with M={} N={} K={}", dtype_name(dtype), encoding.text(),
                                     each.tokens, each.rows, each.columns);
  suite.run_on_each(kernels, name, [&](const std::string& kernel) {
    const GuardedArray y(session, suite.place(each.place), output_dtype, {each.tokens, each.rows}, each.gap);
    const auto multiply = [&](uint32_t flags) {
      const kl_call call = session.call(kernel, flags);
      throw_if_failed(kl_matmul(session.context(), x.tensor(), w.view(), y.tensor(), &options, &call));
      return y.read();
    };
    const HostArray first = multiply(0);
    exact.expect_close(first);
    expect_same_bytes("a second call's y", multiply(KL_CALL_WEIGHTS_READY).bytes, first.bytes);
  });
}

// A NaN scale must spoil its own row's outputs, and no others.
void nan_scale_case(Suite& suite, const Session& session, int32_t dtype) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kColumns = 192;
  constexpr int64_t kBadRow = 17;
  Random random(11);
  HostQuantized weights = quantize_on_host(suite.reference(), random.normals(KL_F32, {kRows, kColumns}).tensor(), {});
  store_float(weights.parts[KL_PART_SCALES].data(), KL_F32, kBadRow * kColumns / 64, std::nanf(""));
  const GuardedQuantized w(session, {}, weights);
  const GuardedArray x(session, {}, random.normals(dtype, {1, kColumns}));
  suite.run_on_each(session.kernels("matmul"), formatted("matmul of {} with a NaN scale", dtype_name(dtype)),
                    [&](const std::string& kernel) {
                      const GuardedArray y(session, {}, dtype, {1, kRows});
                      const kl_call call = session.call(kernel);
                      throw_if_failed(kl_matmul(session.context(), x.tensor(), w.view(), y.tensor(), nullptr, &call));
                      const HostArray result = y.read();
                      for (int64_t row = 0; row < kRows; ++row) {
                        expect(std::isnan(result.at(row)) == (row == kBadRow), "y[{}] is {}", row, result.at(row));
                      }
                    });
}

}  // namespace

void matmul_cases(Suite& suite, const Session& session) {
  constexpr int64_t kSmall = 400000;  // Weights.
  for (const int32_t dtype : kFloatTypes) {
    for (const Case& each : kCases) {
      if (suite.pass().small_only && each.rows * each.columns > kSmall) continue;
      run_case(suite, session, each, {"nf4", each.block_size, each.nested}, dtype);
    }
    nan_scale_case(suite, session, dtype);
  }
  size_t turn = 0;
  for (const Encoding& encoding : awkward_encodings()) {
    for (Case each : kCasesForEveryFormat) {
      each.columns = round_up(each.columns, format_named(encoding.format).column_multiple);
      run_case(suite, session, each, encoding, kFloatTypes[turn++ % 3]);
    }
  }
}

}  // namespace kernlet::check
