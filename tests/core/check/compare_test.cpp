// The conformance suite must be able to fail.
#include "core/check/selftest.hpp"
#include "core/check/selftest/guarded.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

TEST_CASE("a product that lost one term in 512 is caught, even in bf16") {
  check::Random random(1);
  HostArray x = random.normals(KL_BF16, {1, 512});
  const HostArray weights = random.normals(KL_F32, {8, 512});
  HostArray y(KL_BF16, {1, 8});
  x.set(511, 1);
  for (const int terms : {512, 511}) {
    for (int row = 0; row < 8; ++row) {
      float sum = 0;
      for (int k = 0; k < terms; ++k) sum += x.at(k) * weights.at(row * 512 + k);
      y.set(row, sum);
    }
    const check::ExactProduct exact(x, weights, nullptr);
    if (terms == 512) CHECK_NOTHROW(exact.expect_close(y));
    if (terms == 511) CHECK_THROWS_WITH(exact.expect_close(y), has("y[0, "));
  }
}

TEST_CASE("a write outside an operand is caught") {
  const check::Session session(cpu_context());
  for (const auto& [index, where] : {std::pair{-1, "before"}, {3, "between"}, {7, "after"}}) {
    const check::GuardedArray array(session, {}, KL_F32, {2, 3}, 1);
    store_float(array.tensor()->data, KL_F32, index, 0);
    CHECK_THROWS_WITH(array.read(), has(where));
  }
}

TEST_CASE("a backend that computes nothing fails the suite") {
  const Folder folder;
  const std::string plugin = write_file(folder / "stub.so", stub_plugin("stub", "9.0"));
  // Under a sanitizer one family is enough, since the whole suite runs there on the CPU.
  const auto result = check::run_selftest({.device = formatted("cuda:{}", fake::kH100), .plugin = plugin},
                                          check::Scope::kQuick, KERNLET_SANITIZED ? "optimize" : "");
  CHECK(std::ssize(result.failures) > 5 * result.passed);
}

}  // namespace kernlet::test
