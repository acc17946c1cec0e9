#include <regex>

#include "plugins/families/matmul/check/product.hpp"
#include "plugins/families/sparse/check/cases.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {
namespace {

// Long enough that every ring of stages wraps, even where K is split.
void add_deep_cases(std::vector<ProductCase>& cases, int32_t dtype) {
  const ProductCase deep{.tokens = 3, .rows = 19, .columns = 12288, .dtype = dtype, .place = {.exact = true}};
  const auto add = [&](const Encoding& encoding) -> ProductCase& {
    cases.push_back(deep);
    cases.back().encoding = encoding;
    return cases.back();
  };
  add({"dense"});
  add({"dense"}).flags = KL_MATMUL_TRANSPOSE;
  if (dtype == KL_F32) {
    for (const char* format : {"nf4", "map8"}) add({format});
    return;
  }
  for (const FormatInfo& format : every_format()) add({format.name});
  if (dtype == KL_F16) return;
  add({"int8"}).x_encoding = Encoding{"int8"};
  for (const char* format : {"int4_grouped", "mxfp4"}) add({format}).x_encoding = Encoding{"fp8_e4m3"};
  for (const char* x_format : {"fp8_e4m3", "fp8_e5m2"}) {
    for (const char* w_format : {"fp8_e4m3", "fp8_e5m2"}) {
      ProductCase& each = add({w_format, 128});
      each.x_encoding = Encoding{x_format, 128};
      each.x_is_stored = true;
    }
  }
  ProductCase& in_blocks = add({.format = "fp8_e4m3", .block_size = 128, .block_rows = 128});
  in_blocks.x_encoding = Encoding{"fp8_e4m3", 128};
  in_blocks.x_is_stored = true;
}

// The paths that those miss: several tiles for a block, rows that are not aligned, and the kernels that prepare.
std::vector<ProductCase> other_cases() {
  return {
      {.tokens = 512, .rows = 256, .columns = 128, .encoding = {"dense"}},
      {.tokens = 260, .rows = 136, .columns = 256, .encoding = {"q4_0"}},
      {.tokens = 3, .rows = 19, .columns = 12320, .encoding = {"q4_0"}, .dtype = KL_BF16},
      {.tokens = 3, .rows = 19, .columns = 128, .encoding = {.format = "int8_grouped", .reordered = true}},
      {.tokens = 20, .rows = 19, .columns = 70, .encoding = {"dense"}, .counts = {3, 0, 17}},
      {.tokens = 90, .rows = 260, .columns = 256, .encoding = {"q4_k"}, .output_dtype = KL_F32, .counts = {70, 0, 20}},
      {.tokens = 20, .rows = 131, .columns = 333, .encoding = {"int8"}, .x_encoding = Encoding{"int8"}, .threshold = 4},
  };
}

// Skips the kernels in `done`, and adds those that take the case.
void run_case(Suite& suite, const Session& session, const ProductCase& each, const std::regex& wanted,
              std::set<std::string>& done) {
  const PlacedProduct product(suite, session, each);
  for (const std::string& kernel : product.kernels()) {
    if (done.contains(kernel) || !std::regex_search(kernel, wanted)) continue;
    product.reset_output();
    const kl_status status = product.queue(session.call(kernel));
    if (status == KL_UNSUPPORTED) continue;
    kl::check(status);
    product.expect_right(product.output());
    done.insert(kernel);
  }
  say("{}", each.text());
}

// Each of `kernels` must have run.
void try_cases(const Session& session, const Pass& pass, void (*cases)(Suite&, const Session&),
               const std::vector<std::string>& kernels = {}) {
  Suite suite;
  suite.begin(pass);
  cases(suite, session);
  const SelftestResult result = suite.finish(kernels, true);
  expect(result.failures.empty(), "{}", join(result.failures, "\n"));
  say("All {} cases are right.", result.passed);
}

void try_sparse_kernels(const Session& session) {
  const auto cases = [](Suite& suite, const Session& own) {
    sparse_product_cases(suite, own);
    sparse_attention_cases(suite, own);
  };
  std::vector<std::string> kernels;
  for (const char* operation : {"spmm", "sddmm", "sparse_softmax", "sparse_attention"})
    std::ranges::copy(session.kernels(operation), std::back_inserter(kernels));
  try_cases(session, {.small_only = true, .runs_of_each_kernel = 2}, cases, kernels);
}

}  // namespace

void kernels_trial(const std::string& pattern) {
  const Session session(create_context({.device = "cuda", .multiprocessors = 1}));
  const auto asks_for = [&](const char* part) { return pattern.empty() || pattern == part; };
  if (asks_for("sparse")) try_sparse_kernels(session);
  if (asks_for("layers")) try_cases(session, {.small_only = true}, layer_cases);
  if (asks_for("quantize"))
    try_cases(session, {.small_only = true, .runs_of_each_kernel = 6}, kQuantizeCases.in_every_pass);
  if (pattern == "sparse" || pattern == "layers" || pattern == "quantize") return;
  const std::regex wanted(pattern);
  Suite suite;
  for (const ProductCase& each : other_cases()) {
    std::set<std::string> own;
    run_case(suite, session, each, wanted, own);
  }
  std::vector<ProductCase> cases;
  for (const int32_t dtype : {KL_F32, KL_BF16, KL_F16}) add_deep_cases(cases, dtype);
  std::set<std::string> done;
  for (const ProductCase& each : cases) run_case(suite, session, each, wanted, done);
  std::vector<std::string> kernels = session.kernels("matmul");
  std::erase_if(kernels, [&](const std::string& kernel) { return !std::regex_search(kernel, wanted); });
  expect(!kernels.empty(), "no matmul kernel matches {}", pattern);
  for (const std::string& kernel : kernels) expect(done.contains(kernel), "no case ran {}", kernel);
  say("All {} matmul kernels are right.", kernels.size());
}

}  // namespace kernlet::check
