// Plans that force a matmul's kernel, tile or split-K, on the fake driver. No kernel runs here.
#include "tests/fake_driver/fake.hpp"
#include "tests/plugins/products.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

fake::Launch only_launch(const check::Session& session, const Request& request, const Forced& forced) {
  const PlannedLaunch planned = launch_forced(session, request, forced);
  REQUIRE(planned.outcome == "ok");
  REQUIRE(planned.launches.size() == 1);
  CHECK(planned.described_split_k == planned.launches[0].cluster);
  return planned.launches[0];
}

}  // namespace

TEST_CASE("a plan can force a kernel's name, its function or its tile") {
  const check::Session hopper = session_on(fake::kH100);
  const Request request{.mnk = {1, 4096, 4096}};
  REQUIRE_THAT(only_launch(hopper, request, {}).kernel, has("matmul_few_rows"));
  CHECK_THAT(only_launch(hopper, request, {.kernel = "matmul_tiles"}).kernel, has("matmul_tiles_table4_bf16_m16"));
  for (const Forced& forced : {Forced{.tile = "m64_n256_d1"}, Forced{.kernel = "matmul_tiles", .tile = "m64_n256_d1"},
                               Forced{.kernel = "matmul_tiles_table4_bf16_m64_n256_d1"}}) {
    CHECK(only_launch(hopper, request, forced).kernel == "matmul_tiles_table4_bf16_m64_n256_d1");
  }
  // Only other formats have this tile.
  CHECK_THAT(launch_forced(hopper, request, {.kernel = "matmul_tiles", .tile = "m8_n112_d2"}).outcome,
             has("unsupported") && has("matmul_tiles with the tile m8_n112_d2 cannot take"));
  CHECK_THAT(only_launch(hopper, request, {}).kernel, has("matmul_few_rows"));  // A forced choice is not remembered.
}

TEST_CASE("a plan can force every split of K that a cluster holds") {
  const check::Session hopper = session_on(fake::kH100);
  for (const char* format : {"nf4", "q4_k", "dense"}) {
    for (const int64_t split_k : {1, 2, 3, 4, 5, 6, 7, 8}) {
      INFO(format << " in " << split_k);
      const Request request{.mnk = {100, 1024, 2048}, .encoding = {format}};
      const fake::Launch launch = only_launch(hopper, request, {.tile = "m128_n128", .split_k = split_k});
      CHECK((launch.cluster == split_k && launch.blocks == 1024 / 128 * split_k));
    }
  }
  // Each of these takes another kernel or split when it is left alone.
  CHECK(only_launch(hopper, {.mnk = {1, 4096, 4096}}, {.split_k = 2}).cluster == 2);
  const Request deep{.mnk = {64, 128, 16384}, .encoding = {"dense"}};
  REQUIRE(only_launch(hopper, deep, {}).cluster > 1);
  CHECK(only_launch(hopper, deep, {.split_k = 1}).cluster == 1);
}

TEST_CASE("a forced split holds for every panel") {
  const Request request{.mnk = {64, 20000, 4096}, .flags = KL_MATMUL_TRANSPOSE};
  const PlannedLaunch planned = launch_forced(session_on(fake::kH100), request, {.split_k = 5});
  REQUIRE(planned.launches.size() > 2);
  for (const fake::Launch& launch : planned.launches)
    CHECK(launch.cluster == (launch.kernel.starts_with("matmul_tiles") ? 5 : 1));
}

TEST_CASE("a split that no kernel can do is refused with the reason") {
  const check::Session hopper = session_on(fake::kH100);
  const Request request{.mnk = {1, 4096, 768}};
  CHECK(launch_forced(hopper, request, {.tile = "m16_n144_d2", .split_k = 3}).outcome == "ok");
  CHECK_THAT(launch_forced(hopper, request, {.tile = "m16_n144_d2", .split_k = 4}).outcome,
             has("unsupported") && has("K = 768 has steps for only 3"));
  // A kernel that takes decoded panels has shorter steps.
  CHECK_THAT(launch_forced(hopper, request, {.split_k = 4}).launches.at(1).kernel, has("matmul_tiles_dense"));
  CHECK_THAT(launch_forced(hopper, {.mnk = {1, 4096, 4096}}, {.split_k = 9}).outcome,
             has("unsupported") && has("a cluster has at most 8"));
  CHECK_THAT(launch_forced(hopper, request, {.kernel = "matmul_few_rows", .split_k = 2}).outcome,
             has("unsupported") && has("cannot split K"));
  const check::Session ampere = session_on(fake::kA100);
  CHECK_THAT(launch_forced(ampere, request, {.tile = "m16_n64_w8", .split_k = 4}).outcome,
             has("unsupported") && has("with K = 768 it takes at most 3"));
  CHECK_THAT(launch_forced(ampere, {.mnk = {128, 5120, 4096}}, {.tile = "m128_n128_w4", .split_k = 9}).outcome,
             has("unsupported") && has("it takes at most 8"));
}

TEST_CASE("without clusters, only the tiles of the last wave are split, and a second kernel adds their parts") {
  ContextChoice choice = choice_of(fake::kA100);
  choice.multiprocessors = 108;
  const check::Session ampere(create_context(choice));
  const auto planned = [&](int64_t tiles, int64_t split_k) {
    return launch_forced(ampere, {.mnk = {128, 256 * tiles, 4096}, .encoding = {"dense"}},
                         {.tile = "m128_n256_s3", .split_k = split_k});
  };
  CHECK(planned(112, 1).launches.size() == 1);
  const std::vector<fake::Launch> launches = planned(112, 8).launches;
  REQUIRE(launches.size() == 2);
  CHECK(launches[0].blocks == 108 + 4 * 8);
  CHECK_THAT(launches[1].kernel, has("add_splits"));
  CHECK(planned(20, 5).launches.at(0).blocks == 100);
  CHECK_THAT(planned(100, 8).outcome, has("unsupported") && has("would not fit the scratch"));
}

}  // namespace kernlet::test
