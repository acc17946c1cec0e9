#include "core/base/fused_multiply_add.hpp"

#include <cmath>
#include <limits>
#include <random>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

template <class Wide, class Bits, class Real>
void compare_with_fma() {
  using Limits = std::numeric_limits<Real>;
  int64_t wrong = 0;
  int64_t rounded_twice = 0;
  const auto compare = [&](Real a, Real b, Real c) {
    const Real got = fused_through<Wide, Bits>(a, b, c);
    const Real wanted = std::fma(a, b, c);
    wrong += std::isnan(wanted) ? !std::isnan(got) : got != wanted || std::signbit(got) != std::signbit(wanted);
    rounded_twice += std::isfinite(wanted) && static_cast<Real>(Wide{a} * b + c) != wanted;
  };
  const Real edges[] = {0, -Real{0}, 1, -3, Limits::denorm_min(), -Limits::min(), Limits::max(), -Limits::infinity()};
  for (const Real a : edges) {
    for (const Real b : edges) {
      for (const Real c : edges) compare(a, b, c);
    }
  }
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<Real> uniform(-2, 2);
  for (int i = 0; i < 20000; ++i) {
    const Real a = uniform(generator);
    const Real b = uniform(generator);
    compare(a, b, -a * b);
    compare(a, b, std::ldexp(uniform(generator), i % 200 - 100));
    compare(a, 3, Limits::min() * b);  // Often a tie, which the tiny term must break.
  }
  CHECK(wrong == 0);
  CHECK(rounded_twice > 100);
}

}  // namespace

TEST_CASE("the fma of plain arithmetic rounds once") {
  compare_with_fma<double, uint64_t, float>();
#ifdef __SIZEOF_FLOAT128__
  compare_with_fma<__float128, __uint128_t, double>();
#endif
}

}  // namespace kernlet::test
