// Products of two 8-bit operands or of 4 bits by FP8, and LLM.int8's outliers.
#include <cmath>

#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

constexpr int32_t kWhole = KL_BLOCK_WHOLE;

struct Pair {
  Encoding x;
  Encoding w;
  bool x_is_stored;
};

void pair_cases(Suite& suite, const Session& session) {
  const Pair pairs[] = {
      {{"int8"}, {"int8"}, false},
      {{"int8"}, {"int8"}, true},
      {{"fp8_e4m3"}, {"fp8_e4m3"}, false},
      {{"fp8_e4m3", 128}, {"fp8_e4m3", 128, false, 128}, false},
      {{"fp8_e4m3", kWhole, false, kWhole}, {"fp8_e4m3", kWhole, false, kWhole}, true},
      {{"fp8_e5m2", 256}, {"fp8_e4m3", 256, false, 7}, false},
      {{"fp8_e4m3", 128}, {"fp8_e5m2"}, true},
      {{"fp8_e5m2"}, {"fp8_e5m2", 128}, true},
  };
  const ProductCase cases[] = {
      {.tokens = 2, .rows = 3, .columns = 0, .output_dtype = KL_F32},
      {.tokens = 1, .rows = 1, .columns = 1, .place = {.exact = true}},
      {.tokens = 17,
       .rows = 65,
       .columns = 301,
       .dtype = KL_F32,
       .place = {.misaligned = true},
       .gap = 3,
       .output_dtype = KL_F32},
      {.tokens = 3,
       .rows = 40,
       .columns = 4112,
       .dtype = KL_BF16,
       .place = {.exact = true},
       .flags = KL_MATMUL_ACCUMULATE},
      {.tokens = session.is_gpu() ? 263 : 5,
       .rows = 264,
       .columns = 400,
       .place = {.exact = true},
       .output_dtype = KL_F16},
  };
  for (const Pair& pair : pairs) {
    for (ProductCase each : cases) {
      each.encoding = pair.w;
      each.x_encoding = pair.x;
      each.x_is_stored = pair.x_is_stored;
      if (each.dtype != KL_F16 && !pair.x_is_stored) each.input_size = 1e5F;
      run_product_case(suite, session, each);
    }
  }
}

void four_bit_cases(Suite& suite, const Session& session) {
  const Encoding encodings[] = {
      {"mxfp4"},
      {"int4_grouped"},
      {.format = "int4_grouped", .block_size = 256, .zero_points = true, .scale_dtype = KL_BF16},
      {.format = "int4_grouped", .block_size = kWhole, .zero_points = true, .scale_dtype = KL_F32},
      {"int4_grouped", 64},
  };
  const ProductCase cases[] = {
      {.tokens = 1, .rows = 1, .columns = 1, .place = {.exact = true}},
      {.tokens = 17, .rows = 65, .columns = 301, .dtype = KL_F32, .gap = 3, .output_dtype = KL_F32, .input_size = 1e5F},
      {.tokens = 3, .rows = 40, .columns = 2880, .dtype = KL_BF16, .flags = KL_MATMUL_ACCUMULATE},
      {.tokens = 2, .rows = 32, .columns = 4096, .dtype = KL_BF16, .values = Values::kOutlierColumns},
      {.tokens = 134, .rows = 24, .columns = 128, .place = {.exact = true}, .counts = {3, 0, 130, 1}},
      {.tokens = session.is_gpu() ? 263 : 5,
       .rows = 264,
       .columns = 640,
       .place = {.exact = true},
       .output_dtype = KL_F16},
  };
  for (const Encoding& encoding : encodings) {
    for (ProductCase each : cases) {
      each.encoding = encoding;
      each.columns = round_up(each.columns, format_named(encoding.format).column_multiple);
      each.x_encoding = Encoding{"fp8_e4m3"};
      run_product_case(suite, session, each);
    }
  }
}

// From no column, through a few, to every one.
void outlier_cases(Suite& suite, const Session& session) {
  size_t turn = 0;
  for (const float threshold : {100.0F, 5.5F, 4.0F, 1e-30F}) {
    for (const Shape& shape : {Shape{67, 131, 133}, Shape{2, 12, 8300}}) {
      const int32_t dtype = kFloatTypes[turn++ % 3];
      run_product_case(suite, session,
                       {.tokens = shape[0],
                        .rows = shape[1],
                        .columns = shape[2],
                        .encoding = {"int8"},
                        .dtype = dtype,
                        .place = {.exact = true},
                        .gap = shape[0] % 2,
                        .output_dtype = dtype,
                        .x_encoding = Encoding{"int8"},
                        .threshold = threshold});
    }
  }
}

// Every code is the largest, so the sums pass 2^31.
void long_rows_case(Suite& suite, const Session& session) {
  constexpr int64_t kColumns = 140000;
  HostArray ones(KL_F32, {2, kColumns});
  for (int64_t i = 0; i < ones.count(); ++i) ones.set(i, i < kColumns ? 1 : -1);
  const GuardedQuantized codes(session, {}, quantize_on_host(suite.reference(), ones.tensor(), {"int8"}));
  const PlacedProduct alike(
      suite, session,
      {.tokens = 1, .rows = 1, .encoding = {"int8"}, .x_encoding = Encoding{"int8"}, .x_is_stored = true});
  suite.run_on_each(alike.kernels(), "int8 by int8 with K=140000", [&](const std::string& kernel) {
    const GuardedArray y(session, {}, KL_F32, {2, 2});
    const kl_call call = session.call(kernel);
    kl::check(queue<kl_matmul_quantized, kl_matmul_quantized_plan>(session, call, codes.view(), codes.view(),
                                                                   y.tensor(), nullptr));
    const HostArray result = y.read();
    for (int i = 0; i < 4; ++i) {
      const auto wanted = static_cast<float>(i % 3 == 0 ? kColumns : -kColumns);
      expect(std::abs(result.at(i) / wanted - 1) < 1e-5, "y[{}] is {}", i, result.at(i));
    }
  });
}

// A value that is not finite spoils its own token alone, and is no fault. A finite one that is too large is one.
void bad_input_case(Suite& suite, const Session& session, const Encoding& encoding, float bad) {
  constexpr int64_t kRows = 128;
  constexpr int64_t kColumns = 272;
  constexpr int64_t kBad = kColumns + 141;
  Random random(12);
  HostArray inputs = random.normals(KL_BF16, {3, kColumns});
  inputs.set(kBad, bad);
  const GuardedArray x(session, suite.place({}), inputs, 2);
  const GuardedQuantized w(
      session, suite.place({}),
      quantize_on_host(suite.reference(), random.normals(KL_F32, {kRows, kColumns}).tensor(), encoding));
  auto options = sized<kl_matmul_options>();
  options.x_format = w.view()->format;
  const PlacedProduct alike(suite, session,
                            {.tokens = 1, .rows = 1, .encoding = encoding, .x_encoding = Encoding{encoding.format}});
  suite.run_on_each(alike.kernels(), formatted("{} in an x that is quantized for {}", bad, encoding.text()),
                    [&](const std::string& kernel) {
                      const GuardedArray y(session, suite.place({}), HostArray(KL_BF16, {3, kRows}));
                      const auto multiply = [&](kl_call call) {
                        call.kernel = session.call(kernel).kernel;
                        return queue<kl_matmul, kl_matmul_plan>(session, call, x.tensor(), w.view(), y.tensor(),
                                                                &options);
                      };
                      if (std::isfinite(bad)) {
                        expect_report(session, KL_CAUSE_TOO_LARGE, kBad, multiply);
                      } else {
                        kl::check(multiply(session.call()));
                      }
                      session.synchronize();
                      const HostArray result = y.read();
                      for (int64_t i = 0; i < result.count(); ++i)
                        expect(std::isnan(result.at(i)) == (i / kRows == 1), "y[{}] is {}", i, result.at(i));
                    });
}

}  // namespace

void eight_bit_cases(Suite& suite, const Session& session) {
  pair_cases(suite, session);
  four_bit_cases(suite, session);
  outlier_cases(suite, session);
  if (!suite.pass().all_on_host) long_rows_case(suite, session);
  for (const Encoding& encoding : {Encoding{"int8"}, Encoding{"fp8_e4m3"}, Encoding{"fp8_e4m3", 128, false, 128},
                                   Encoding{"fp8_e5m2", kWhole, false, kWhole}}) {
    for (const float bad : {NAN, -INFINITY, 3e38F}) bad_input_case(suite, session, encoding, bad);
  }
}

}  // namespace kernlet::check
