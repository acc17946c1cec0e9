#include "core/check/selftest.hpp"

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

void check_family(const char* family, int64_t least = 1000, check::Scope scope = check::Scope::kUsual) {
  const check::SelftestResult result =
      check::run_selftest({.device = "cpu", .plugin_path = KERNLET_PLUGIN_FOLDER}, scope, family);
  CHECK(result.failures == std::vector<std::string>{});
  CHECK(result.passed > least);
}

}  // namespace

TEST_CASE("the CPU passes the conformance suite for matmul") { check_family("matmul"); }
TEST_CASE("the CPU passes the conformance suite for quantize") { check_family("quantize"); }
TEST_CASE("the CPU passes the conformance suite for compress") { check_family("compress"); }
TEST_CASE("the CPU passes the conformance suite for sparse") { check_family("sparse"); }
TEST_CASE("the CPU passes the conformance suite for optimize") { check_family("optimize", 50); }
TEST_CASE("the CPU passes the conformance suite for llm") { check_family("llm", 500, check::Scope::kQuick); }
TEST_CASE("the CPU passes the conformance suite for msm") { check_family("msm", 400, check::Scope::kQuick); }

}  // namespace kernlet::test
