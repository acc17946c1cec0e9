// How the real plugins choose and launch sparse kernels, on the fake driver. No kernel runs here.
#include "core/check/selftest.hpp"
#include "core/check/selftest/suite.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/plugins/sessions.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

struct Planned {
  std::string kernels;
  uint64_t scratch;
};

// A square int8 product, with vectors of 8.
Planned spmm_of(const check::Session& session, int64_t side, double density) {
  const auto entries = static_cast<int64_t>(density * static_cast<double>(side * side) / 8);
  const check::DeviceArray arrays[] = {{session, KL_I32, {side / 8 + 1}},
                                       {session, KL_I32, {entries}},
                                       {session, KL_I8, {entries, 8}},
                                       {session, KL_I8, {side, side}},
                                       {session, KL_I32, {side, side}}};
  const kl_sparse a{sizeof(a),        0, KL_SPARSE_VECTORS, 8, side, side, arrays[0].tensor, arrays[1].tensor,
                    arrays[2].tensor, {}};
  Planned planned{};
  kl::check(kl_spmm_scratch(session.context(), &a, &arrays[3].tensor, &arrays[4].tensor, nullptr, &planned.scratch));
  fake::set({});
  kl::check(kl_spmm(session.context(), &a, &arrays[3].tensor, &arrays[4].tensor, nullptr, nullptr));
  for (const fake::Launch& launch : fake::observe().launches) planned.kernels += launch.kernel + " ";
  return planned;
}

}  // namespace

TEST_CASE("the conformance cases launch every sparse kernel within its GPU's limits") {
  for (const int gpu : {fake::kT4, fake::kA10, fake::kH100}) {
    fake::set({});
    const check::SelftestResult result = check::run_selftest(choice_of(gpu), check::Scope::kQuick, "sparse");
    for (const std::string& failure : result.failures)
      CHECK_THAT(failure, has("; expected") || has("where nothing takes part"));
    const std::vector<fake::Launch> launches = fake::observe().launches;
    const check::Session session = session_on(gpu);
    std::vector<std::string> kernels = session.kernels(check::kPrepares);  // Those of every family.
    std::erase_if(kernels, [](const std::string& name) {
      return !name.starts_with("arrange_lines") && !name.starts_with("expand_bands") &&
             !name.starts_with("sample_panel");
    });
    REQUIRE(!kernels.empty());
    for (const char* operation : {"spmm", "sddmm", "sparse_softmax", "sparse_attention"})
      std::ranges::copy(session.kernels(operation), std::back_inserter(kernels));
    for (const std::string& kernel : kernels) {
      INFO(kernel);
      // Turing has no tiles for SDDMM.
      CHECK((std::ranges::count(launches, kernel, &fake::Launch::kernel) > 0) !=
            (gpu == fake::kT4 && kernel.starts_with("sample_panel")));
    }
  }
}

TEST_CASE("a dense enough matrix is expanded in bounded scratch, and a sparse one takes none") {
  const check::Session session = session_on(fake::kH100);
  const Planned sparse = spmm_of(session, 4096, 0.01);
  CHECK_THAT(sparse.kernels, has("spmm_vectors"));
  CHECK(sparse.scratch == 0);
  const Planned dense = spmm_of(session, 8192, 0.5);
  CHECK_THAT(dense.kernels, has("expand_bands") && has("spmm_tiles"));
  CHECK(dense.scratch <= 64'001'000);
}

}  // namespace kernlet::test
