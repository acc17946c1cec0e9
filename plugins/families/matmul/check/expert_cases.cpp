// Mixtures of experts.
#include <cmath>

#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

ProductCase with_counts(ProductCase each, const std::vector<int64_t>& counts) {
  each.counts = counts;
  for (const int64_t count : counts) each.tokens += count;
  return each;
}

void bad_counts_case(Suite& suite, const Session& session, const std::vector<int64_t>& counts, int64_t faulty) {
  const PlacedProduct product(suite, session,
                              with_counts({.rows = 24, .columns = 64, .encoding = {"q4_0"}}, {3, 0, 4}));
  product.zero_output();
  product.set_counts(counts);
  expect_report(session, KL_CAUSE_BAD_COUNTS, faulty, [&](const kl_call& call) { return product.queue(call); });
  const HostArray y = product.output();
  for (int64_t i = 0; i < y.count(); ++i) expect(std::isnan(y.at(i)), "y[{}] is {}; expected NaN", i, y.at(i));
}

// More tiles than the GPU has multiprocessors, so that a persistent block meets long, short and empty ones.
void persistent_cases(Suite& suite, const Session& session) {
  std::vector<int64_t> counts = {257, 0, 64, 65, 130, 0, 330};
  for (int64_t i = 0; i < 70; ++i) counts.push_back(i % 5);
  const ProductCase cases[] = {
      {.rows = 260, .columns = 128, .encoding = {"int4_grouped"}, .dtype = KL_BF16, .output_dtype = KL_BF16},
      {.rows = 132, .columns = 288, .encoding = {"q4_0"}, .output_dtype = KL_F32},
      {.rows = 132, .columns = 72, .encoding = {"dense"}, .place = {.exact = true}},
      {.rows = 256,
       .columns = 128,
       .encoding = {"fp8_e4m3", 128, false, 128},
       .output_dtype = KL_F16,
       .x_encoding = Encoding{"fp8_e4m3", 128}},
      {.rows = 132, .columns = 128, .encoding = {"mxfp4"}, .dtype = KL_BF16, .x_encoding = Encoding{"fp8_e4m3"}},
  };
  for (const ProductCase& each : cases) run_product_case(suite, session, with_counts(each, counts));
}

}  // namespace

void expert_cases(Suite& suite, const Session& session) {
  const ProductCase cases[] = {
      {.rows = 37, .columns = 160, .encoding = {.nested = true}, .place = {.exact = true}, .output_dtype = KL_F16},
      {.rows = 5, .columns = 33, .encoding = {"fp4"}, .dtype = KL_F32, .gap = 1},
      {.rows = 136, .columns = 96, .encoding = {"mxfp4"}, .dtype = KL_BF16, .output_dtype = KL_BF16},
      {.rows = 19, .columns = 256, .encoding = {"q6_k"}, .place = {.exact = true}, .flags = KL_MATMUL_ACCUMULATE},
      {.rows = 24, .columns = 64, .encoding = {.format = "int4_grouped", .block_size = 32, .reordered = true}},
      {.rows = 40, .columns = 72, .encoding = {"dense"}, .dtype = KL_BF16, .gap = 8, .output_dtype = KL_F32},
      {.rows = 40, .columns = 21, .encoding = {"dense"}, .place = {.exact = true}, .flags = KL_MATMUL_TRANSPOSE},
      {.rows = 64, .columns = 40, .encoding = {"q8_0"}, .output_dtype = KL_F16, .flags = KL_MATMUL_TRANSPOSE},
      {.rows = 16, .columns = 272, .encoding = {"fp8_e4m3", 128, false, 8}, .x_encoding = Encoding{"fp8_e4m3", 128}},
      {.rows = 9,
       .columns = 70,
       .encoding = {"int8"},
       .output_dtype = KL_F32,
       .x_encoding = Encoding{"int8"},
       .threshold = 5},
  };
  for (const ProductCase& each : cases)
    run_product_case(suite, session, with_counts(each, {0, 3, 70, 0, 0, each.rows % 2 + 16, 1, 0}));

  if (session.is_gpu() && !suite.pass().all_on_host) persistent_cases(suite, session);

  const ProductCase small{.rows = 8, .columns = 32, .encoding = {"q4_0"}};
  std::vector<int64_t> many(300);
  for (size_t expert = 0; expert < many.size(); expert += 7) many[expert] = 1 + static_cast<int64_t>(expert % 3);
  for (const std::vector<int64_t>& counts : {many, {0, 0}, {300}})
    run_product_case(suite, session, with_counts(small, counts));

  const std::pair<std::vector<int64_t>, int64_t> faults[] = {
      {{3, 0, 3}, 2}, {{7, 7, 7}, 2}, {{4, -1, 4}, 1}, {{int64_t{1} << 32, 3, 4}, 0}};
  for (const auto& fault : faults)
    suite.run("counts of experts that do not add up",
              [&] { bad_counts_case(suite, session, fault.first, fault.second); });
}

}  // namespace kernlet::check
