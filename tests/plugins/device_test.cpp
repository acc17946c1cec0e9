// How a GPU's own figures shape the launches, on the fake driver. No kernel runs here.
#include <kernlet/llm.h>

#include <numeric>

#include "tests/plugins/products.hpp"
#include "tests/support/machine.hpp"

namespace kernlet::test {
namespace {

// Of the forced kernel, on the GPU that FAKE_CUDA describes.
double estimate_on(const std::string& gpu, const std::string& options, const std::string& kernel) {
  const Machine machine(gpu);
  machine.install("kernlet-sm80.so", read_file(KERNLET_PLUGIN_FOLDER "/kernlet-sm80.so"));
  const Folder folder;
  const Finished finished =
      machine.run("tune --dtype f16 --every-kernel --json --output " + folder.path() + " " + options);
  REQUIRE(finished.code == 0);
  const auto timings = nlohmann::json::parse(finished.out);
  const auto& choices = timings["trials"][0]["choices"];
  const auto found = std::ranges::find_if(choices, [&](const auto& each) { return each["kernel"] == kernel; });
  REQUIRE(found != choices.end());
  return (*found)["estimate"];
}

int64_t count_of(const std::vector<fake::Launch>& launches, const std::string& function) {
  return std::ranges::count_if(launches, [&](const auto& each) { return each.kernel.starts_with(function); });
}

// The share of the multiprocessors' time that a product's blocks fill. Only the tiles of the last wave are split, and
// where their number is in doubt this takes the worst.
double fill_of(int64_t blocks, int64_t split_k, int64_t multiprocessors) {
  double worst = 1;
  for (int64_t parts = split_k; parts <= std::min(blocks, split_k * multiprocessors); parts += split_k) {
    const int64_t whole = blocks - parts;
    if (whole % multiprocessors != 0) continue;
    worst = std::min(worst, static_cast<double>(whole * split_k + parts) /
                                static_cast<double>(whole * split_k + round_up(parts, multiprocessors)));
  }
  return worst;
}

// The worst of the first product and the last. A plan describes only the first's split, so the last is judged
// only if it has none.
double fill_of(const PlannedLaunch& planned, int64_t multiprocessors) {
  const auto& launches = planned.launches;
  const auto first =
      std::ranges::find_if(launches, [](const auto& each) { return each.kernel.starts_with("matmul_"); });
  REQUIRE(first != launches.end());
  const bool ends_split = launches.back().kernel.starts_with("add_splits");
  return std::min(fill_of(first->blocks, planned.described_split_k, multiprocessors),
                  ends_split ? 1 : fill_of(product_among(launches).blocks, 1, multiprocessors));
}

}  // namespace

TEST_CASE("the estimates follow the GPU's bandwidth, L2 cache and tensor cores") {
  const auto streaming = [](const std::string& gpu) {
    return estimate_on(gpu, "--format q8_0 --shape 8192x4096 --tokens 1", "matmul_gemv_each_each_m4_w16");
  };
  CHECK(streaming("gpus=8.6;gbps=150") > 1.8 * streaming("gpus=8.6;gbps=300"));
  const auto tiled = [](const std::string& gpu) {
    return estimate_on(gpu, "--format dense --shape 8192x8192 --tokens 2048",
                       "matmul_warp_tiles_dense_f16_m128_n256_k32_s4");
  };
  const double cached = tiled("gpus=8.6;l2=80000000");
  CHECK(tiled("gpus=8.6;l2=2000000;gbps=100") > 1.05 * tiled("gpus=8.6;l2=80000000;gbps=100"));
  CHECK(tiled("gpus=8.0;l2=80000000") < 0.8 * cached);
}

// A smaller layer ends before a split of K could pay for its second launch. A few tokens wait for the
// memory, which half of these multiprocessors can keep busy.
TEST_CASE("no product of a real layer leaves much of a card idle") {
  const int gpu = GENERATE(fake::kT4, fake::kA100, fake::kA10, fake::kL4);
  ContextChoice choice = choice_of(gpu);
  choice.multiprocessors = GENERATE(40, 58, 84, 108, 128);
  const check::Session session(create_context(choice));
  std::vector<double> fills;
  for (const auto& [rows, columns] :
       {std::pair{2560, 9728}, {3584, 3584}, {4096, 4096}, {14336, 4096}, {4096, 14336}, {5120, 8192}, {18944, 3584}}) {
    for (const char* format : {"int4_grouped", "nf4", "q6_k", "dense"}) {
      for (const int64_t tokens : {1, 8, 16, 48, 128, 512, 2000}) {
        const PlannedLaunch planned = launch_forced(session, {{tokens, rows, columns}, KL_F16, {format}}, {});
        INFO(product_among(planned.launches).kernel << " at " << shape_text(Shape{tokens, rows, columns}) << " on "
                                                    << choice.multiprocessors);
        CHECK(fills.emplace_back(fill_of(planned, choice.multiprocessors)) > (tokens < 64 ? 0.5 : 0.7));
      }
    }
  }
  CHECK(std::accumulate(fills.begin(), fills.end(), 0.0) > 0.9 * static_cast<double>(fills.size()));
}

TEST_CASE("the driver's occupancy overrules the one that was assumed") {
  const Request request{.mnk = {16, 6144, 4096}, .encoding = {"q4_k"}};
  REQUIRE(launch_of(session_on(fake::kH100), request).kernel.ends_with("_r2"));
  CHECK_FALSE(launch_of(session_on(fake::kH100), request, {.most_resident = 1}).kernel.ends_with("_r2"));
}

TEST_CASE("no cluster is larger than the driver allows, as on a small MIG slice") {
  const Request deep{.mnk = {64, 128, 16384}, .encoding = {"dense"}};
  const Request large{.mnk = {4096, 8192, 1024}, .encoding = {"dense"}};
  REQUIRE(launch_of(session_on(fake::kH100), deep).cluster > 4);
  REQUIRE(launch_of(session_on(fake::kH100), large).cluster == 2);
  for (const int largest : {1, 2, 4}) {
    const check::Session slice = session_on(fake::kH100);
    CHECK(std::cmp_equal(launch_of(slice, deep, {.largest_cluster = largest}).cluster, largest));
    CHECK(std::cmp_equal(launch_of(slice, large, {.largest_cluster = largest}).cluster, std::min(largest, 2)));
  }
}

// These GPUs may do 2.5e11 multiply-adds in a launch.
TEST_CASE("a GPU that drives a display gets long work in several launches") {
  const check::Session headless = session_on(fake::kA10);
  const check::Session desktop = session_on(fake::kA10WithDisplay);

  SECTION("matmul") {
    const Request usual{.mnk = {2048, 8192, 4096}, .encoding = {"dense"}};
    CHECK(count_of(launches_of(desktop, usual), "matmul") == 1);
    const Request huge{.mnk = {32768, 8192, 4096}, .encoding = {"dense"}};
    CHECK(count_of(launches_of(desktop, huge), "matmul") == 8);
    CHECK(count_of(launches_of(headless, huge), "matmul") == 1);
  }

  SECTION("attention") {
    const auto launches_on = [](const check::Session& session) {
      const check::DeviceArray q(session, KL_F16, {32, 4096, 128});
      const check::DeviceArray y(session, KL_F16, {32, 4096, 128});
      const check::DeviceArray cache(session, KL_F16, {1, 16384, 128});
      kl_tensor operands[KL_LLM_ATTENTION_OPERANDS] = {q.tensor, cache.tensor, cache.tensor, {}, {}, y.tensor};
      fake::set({});
      kl::check(kl_run(session.context(), KL_LLM_ATTENTION, std::size(operands), operands, nullptr, nullptr));
      return count_of(fake::observe().launches, "attention");
    };
    CHECK(launches_on(headless) == 1);
    CHECK(launches_on(desktop) == 4);
  }

  SECTION("SpMM") {
    const auto launches_on = [](const check::Session& session) {
      constexpr int64_t kSide = 8192;
      const check::DeviceArray arrays[] = {{session, KL_I32, {kSide + 1}},
                                           {session, KL_I32, {kSide * 1000}},
                                           {session, KL_F32, {kSide * 1000}},
                                           {session, KL_F32, {2, kSide, kSide}},
                                           {session, KL_F32, {2, kSide, kSide}}};
      const kl_sparse a{sizeof(a),        0, KL_SPARSE_VECTORS, 1, kSide, kSide, arrays[0].tensor, arrays[1].tensor,
                        arrays[2].tensor, {}};
      fake::set({});
      kl::check(kl_spmm(session.context(), &a, &arrays[3].tensor, &arrays[4].tensor, nullptr, nullptr));
      return fake::observe().launches.size();
    };
    CHECK(launches_on(desktop) == 8 * launches_on(headless));
  }
}

}  // namespace kernlet::test
