#include "core/check/selftest.hpp"

#include "tests/support/support.hpp"

namespace kernlet::test {

TEST_CASE("the CPU passes the conformance suite") {
  const check::SelftestResult result = check::run_selftest({.device = "cpu"}, check::Scope::kUsual);
  CHECK(result.failures == std::vector<std::string>{});
  CHECK(result.passed > 1000);
}

}  // namespace kernlet::test
