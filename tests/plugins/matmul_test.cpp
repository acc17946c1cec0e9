// How the real plugins choose and launch matmul kernels, on the fake driver. No kernel runs here.
#include <deque>
#include <nlohmann/json.hpp>

#include "core/check/encodings.hpp"
#include "plugins/families/matmul/kernels/decoders/layout.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/plugins/products.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

using check::Session;

// A product that a kernel takes, by the words in its name.
Request request_for(const std::string& kernel) {
  Request request{.mnk = {20, 512, 512}, .call_flags = KL_CALL_WEIGHTS_READY, .kernel = kernel};
  const auto is_named = [&](const std::string& words) { return kernel.find("_" + words + "_") != std::string::npos; };
  for (const int32_t dtype : {KL_F32, KL_F16, KL_BF16}) {
    if (is_named(dtype_name(dtype))) request.dtype = dtype;
  }
  if (is_named("gemv")) request.encoding.format = "q4_k";
  if (is_named("dots_dense") || is_named("slabs_dense")) request.encoding.format = "dense";
  if (is_named("table8")) request.encoding.format = "map8";
  if (is_named("warp_steps")) request.mnk[0] = 8;
  if (is_named("transposed")) request.flags = KL_MATMUL_TRANSPOSE;
  for (const FormatInfo& format : every_format()) {
    if (is_named(format.name + "_" + dtype_name(request.dtype))) request.encoding.format = format.name;
    for (const char* input : {"int8", "fp8_e4m3", "fp8_e5m2"}) {
      if (!is_named(format.name + "_" + input) || (format.name == "int8" && is_named("grouped"))) continue;
      request.encoding.format = format.name;
      request.x_format = describe_quantized(host_tensor(nullptr, KL_F32, {1}), {input}).format;
    }
  }
  if (is_named("long")) {
    request.encoding.format = "int8";
    request.x_format = KL_FORMAT_INT8;
  }
  if (is_named("blocks")) {
    request.encoding = {.format = "fp8_e4m3", .block_size = 128, .block_rows = 128};
    request.x_format = KL_FORMAT_FP8_E4M3;
  }
  return request;
}

}  // namespace

TEST_CASE("every listed kernel launches within its GPU's limits, with all the GPUs in one process") {
  const int64_t objects = fake::observe().live_objects;
  const char* plugins[] = {"sm75", "sm80", "sm80", "sm89", "sm90", "sm90"};
  std::vector<Session> sessions;
  for (int gpu = 0; gpu < 6; ++gpu) {
    const Session& session = sessions.emplace_back(session_on(gpu));
    CHECK(session.description()["backend"] == plugins[gpu]);
    CHECK(outcome(kl_context_warm(session.context())) == "ok");
    for (const std::string& kernel : session.kernels("matmul")) {
      INFO(kernel);
      const fake::Launch launch = product_among(launches_of(session, request_for(kernel)));
      CHECK((launch.kernel == kernel && launch.device == gpu));
    }
  }
  sessions.clear();
  CHECK(fake::observe().live_objects == objects);
  CHECK(fake::observe().highest_symbol_version == 12000);
}

TEST_CASE("sm80 offers its tallest tiles only on a GPU with the shared memory for them") {
  const Request request{.mnk = {16, 28672, 1024}, .kernel = "matmul_few_rows_table4_by64_bf16_m16_n112_w8"};
  CHECK(launch_of(session_on(fake::kA100), request).shared_bytes > 99 * 1024);
  CHECK_THROWS(launches_of(session_on(fake::kA10), request));
  CHECK_THAT(launch_of(session_on(fake::kA10), {request.mnk}).kernel, has("_table4_"));
}

TEST_CASE("Q, K and V of a few tokens are one launch that fills the GPU") {
  const Session hopper = session_on(fake::kH100);
  const auto launches = [&](int64_t tokens, const std::vector<Encoding>& encodings) {
    std::deque<Described> products;
    std::vector<kl_quantized> w;
    std::vector<kl_tensor> y;
    for (const Encoding& encoding : encodings) {
      const Request request{.mnk = {tokens, w.empty() ? 4096 : 1024, 4096}, .encoding = encoding};
      products.emplace_back(hopper, request).give_memory(hopper);
      w.push_back(products.back().w);
      y.push_back(products.back().y);
    }
    const kl_call call = hopper.call();
    fake::set({});
    kl::check(
        kl_matmul_many(hopper.context(), &products[0].x, w.data(), nullptr, y.data(), std::ssize(w), nullptr, &call));
    return fake::observe().launches;
  };
  for (const Encoding& each : {Encoding{"nf4"}, Encoding{"nf4", 64, true}, Encoding{"fp4", 32}, Encoding{"q4_k"}}) {
    for (const int64_t tokens : {1, each.format == "q4_k" ? 2 : 16}) {
      CAPTURE(each.text(), tokens);
      const std::vector<fake::Launch> joint = launches(tokens, {each, each, each});
      REQUIRE(joint.size() == 1);
      CHECK(joint[0].blocks >= 120);
    }
  }
  CHECK(launches(1, {{"nf4"}, {"nf4", 128}, {"nf4"}}).size() == 3);
  CHECK(launches(1, {{"nf4"}, {"nf4"}, {"nf4", 64, true}}).size() == 3);
  CHECK(launches(64, {{"nf4"}, {"nf4"}, {"nf4"}}).size() == 3);
}

TEST_CASE("a call's first launch is dependent only on the caller's promise, and only if the kernel waits") {
  const Session hopper = session_on(fake::kH100);
  for (const char* format : {"nf4", "q4_0", "dense"}) {
    Request request{.mnk = {1, 64, 64}, .encoding = {format}};
    CHECK_FALSE(launch_of(hopper, request).dependent);
    request.call_flags = KL_CALL_WEIGHTS_READY;
    CHECK(launch_of(hopper, request).dependent);
    CHECK_FALSE(launch_of(session_on(fake::kA100), request).dependent);
    request.dtype = KL_F32;
    const fake::Launch first = launches_of(hopper, request).front();
    CHECK(first.dependent == first.kernel.starts_with("matmul_gemv"));
  }
}

TEST_CASE("NF4 with few tokens takes whole waves") {
  const Session hopper = session_on(fake::kH100);
  CHECK_THAT(launch_of(hopper, {{1, 1536, 576}, KL_F16}).kernel, has("by64_f16_m8"));
  CHECK_THAT(launch_of(hopper, {{8, 11008, 7392}}).kernel, has("by32_bf16_m8"));
  CHECK(launch_of(hopper, {{1, 4096, 4096}}).blocks == 132);
  CHECK(launch_of(hopper, {{1, 28672, 8192}}).blocks == 264);
  CHECK_THAT(launch_of(hopper, {{16, 576, 128256}}).kernel, has("matmul_tiles"));  // Which can split K.
}

TEST_CASE("Turing multiplies bf16 on its tensor cores, as scaled copies in f16") {
  const Session turing = session_on(fake::kT4);
  const auto functions_for = [&](const char* format, uint32_t flags = 0) {
    std::vector<std::string> names;
    for (const fake::Launch& launch : launches_of(turing, {{128, 2560, 1024}, KL_BF16, {format}, flags})) {
      if (!launch.kernel.starts_with("add_splits"))
        names.push_back(launch.kernel.substr(0, launch.kernel.find("_each")));
    }
    return join(names, " ");
  };
  CHECK_THAT(functions_for("q4_k"), has("scale_rows matmul_warp_slabs_q4_k_f16"));
  CHECK_THAT(functions_for("dense"), has("scale_rows") && has("_f16_m"));
  CHECK_THAT(functions_for("nf4", KL_MATMUL_TRANSPOSE), has("scale_columns matmul_warp_tiles_transposed_f16"));
}

TEST_CASE("every format is fused for few tokens") {
  for (const int gpu : {fake::kT4, fake::kA10, fake::kH100}) {
    const Session session = session_on(gpu);
    for (const FormatInfo& format : every_format()) {
      INFO(format.name);
      CHECK(Described(session, {{4, 4096, 4096}, KL_F16, {format.name}}).scratch(session) == 0);
      CHECK_THAT(product_among(launches_of(session, {{16, 4096, 4096}, KL_F16, {format.name}})).kernel, !has("dense"));
    }
  }
}

TEST_CASE("FP8 by FP8 leaves wgmma only for an output in f32") {
  const Session hopper = session_on(fake::kH100);
  Request request{.mnk = {16, 4096, 4096}, .encoding = {"fp8_e4m3"}, .x_format = KL_FORMAT_FP8_E4M3};
  CHECK_THAT(launches_of(hopper, request).back().kernel, has("matmul_tiles"));
  request.dtype = KL_F32;
  CHECK_THAT(product_among(launches_of(hopper, request)).kernel, has("matmul_warp_tiles"));
}

TEST_CASE("FP8 blocks change the operands' sides only where a tile lies in one block") {
  const Session hopper = session_on(fake::kH100);
  const auto kernel_for = [&](int64_t columns, int32_t block_rows) {
    const Request request{.mnk = {4096, 1024, columns},
                          .encoding = {.format = "fp8_e4m3", .block_size = 128, .block_rows = block_rows},
                          .x_format = KL_FORMAT_FP8_E4M3};
    return launches_of(hopper, request).back().kernel;
  };
  CHECK_THAT(kernel_for(1024, 128), has("blocks"));
  CHECK_THAT(kernel_for(1024, 64), !has("blocks"));
  CHECK_THAT(kernel_for(1025, 128), !has("blocks"));
}

TEST_CASE("a remembered choice is the one that a new context makes") {
  const Session old = session_on(fake::kH100);
  for (const Shape& mnk : {Shape{1, 512, 512}, Shape{300, 512, 512}, Shape{1, 20000, 512}, Shape{1, 512, 20480}}) {
    for (const Request& request :
         {Request{mnk}, Request{mnk, KL_F16}, Request{mnk, KL_F16, {"nf4", 32}}, Request{mnk, KL_F16, {"q4_0"}},
          Request{mnk, KL_F16, {"dense"}}, Request{.mnk = mnk, .dtype = KL_F16, .flags = KL_MATMUL_TRANSPOSE}}) {
      CHECK(launches_of(old, request).back().kernel == launches_of(session_on(fake::kH100), request).back().kernel);
    }
  }
}

TEST_CASE("Hopper splits a long K, keeps its blocks for many tiles, and copies what it cannot address") {
  const Session hopper = session_on(fake::kH100);
  CHECK(launch_of(hopper, {.mnk = {64, 128, 16384}, .encoding = {"dense"}}).blocks > 2);
  const fake::Launch tiled = launch_of(hopper, {.mnk = {4096, 4096, 1024}, .encoding = {"int4_grouped"}});
  CHECK((tiled.kernel == "matmul_tiles_int4_grouped_bf16_m256_n128" && tiled.blocks == 132));
  const auto odd = launches_of(hopper, {.mnk = {5, 64, 65}, .encoding = {"dense"}});
  REQUIRE(odd.size() == 3);
  CHECK((odd[0].kernel.starts_with("align_rows") && odd[1].kernel == odd[0].kernel));
  CHECK_THAT(launches_of(hopper, {.mnk = {1, 4096, 4096}, .encoding = {.format = "int4_grouped", .reordered = true}})[0]
                 .kernel,
             has("reorder_inputs"));
}

TEST_CASE("a few tokens by plain weights take small tiles, and split a long K") {
  const Session hopper = session_on(fake::kH100);
  for (const Request& kind : {Request{.mnk = {}, .encoding = {"dense"}},
                              Request{.mnk = {}, .encoding = {"int8"}, .x_format = KL_FORMAT_INT8}}) {
    for (const auto& [rows, columns] : {std::pair{4096, 4096}, {14336, 4096}, {4096, 14336}}) {
      Request request = kind;
      request.mnk = {16, rows, columns};
      const fake::Launch launch = launches_of(hopper, request).back();
      CHECK_THAT(launch.kernel, has("_m16_"));
      CHECK((launch.cluster > 1) == (columns > rows));
    }
  }
}

TEST_CASE("one token streams a small layer, and takes tiles on a large one") {
  const Session hopper = session_on(fake::kH100);
  CHECK_THAT(launch_of(hopper, {.mnk = {1, 1024, 4096}, .encoding = {"int4_grouped"}}).kernel, has("warp_steps"));
  CHECK_THAT(launch_of(hopper, {.mnk = {1, 4096, 4096}, .encoding = {"int4_grouped"}}).kernel, has("matmul_tiles"));
}

TEST_CASE("NF4 whose blocks cross its rows takes the widest blocks only in one wave") {
  const Session hopper = session_on(fake::kH100);
  for (const int64_t tokens : {1, 8}) {
    for (const int64_t rows : {576, 1536, 7392, 11008, 128256}) {
      const std::string kernel = launch_of(hopper, {.mnk = {tokens, rows, 7392}}).kernel;
      INFO(kernel << " for " << rows);
      CHECK(kernel.ends_with("by32_bf16_m8_n32_w16") == (rows <= 1536));
    }
  }
}

TEST_CASE("the scratch is at most 64 MB") {
  for (const int gpu : {fake::kT4, fake::kH100}) {
    const Session session = session_on(gpu);
    for (const Shape& mnk :
         {Shape{1, 128256, 8192}, Shape{4096, 28672, 8192}, Shape{70000, 4096, 14336}, Shape{9000, 20000, 50257}}) {
      const Request requests[] = {
          {mnk, KL_F16, {"map8"}},
          {mnk, KL_F32, {"int4_grouped"}},
          {mnk, KL_F16, {"dense"}},
          {mnk, KL_F16, {"nf4"}, KL_MATMUL_TRANSPOSE},
          {mnk, KL_F16, {.format = "int4_grouped", .reordered = true}},
          {mnk, KL_BF16, {"int8"}, 0, KL_FORMAT_INT8},
      };
      for (const Request& request : requests) {
        INFO(request.encoding.text() << " at " << shape_text(mnk));
        CHECK(Described(session, request).scratch(session) <= 64'000'000);
        Described experts(session, request);
        kl_tensor view = experts.w.view;
        std::ranges::copy(Shape{8, view.shape[0], view.shape[1]}, view.shape);
        view.rank = 3;
        experts.w.view = view;
        if (request.encoding.format != "dense") experts.w = describe_quantized(view, request.encoding);
        experts.options.expert_rows = session.on_device(host_tensor(nullptr, KL_I32, {8}), nullptr);
        CHECK(experts.scratch(session) <= 64'000'000);
      }
    }
  }
}

TEST_CASE("of a product's pointers, only an input's alignment changes its scratch") {
  const Session session = session_on(fake::kH100);
  alignas(16) uint16_t values[2] = {};
  for (const int64_t tokens : {1, 200}) {
    Described product(session, {{tokens, 9000, 4096}, KL_F16, {"q4_0"}});
    product.y.data = product.w.parts[KL_PART_CODES].data = &values[1];
    CHECK(product.scratch(session) == 0);
    product.x.data = &values[1];
    CHECK(product.scratch(session) >= static_cast<uint64_t>(tokens) * 4096 * 2);
  }
}

TEST_CASE("the decoder's factors cancel the rounding of NF4's levels") {
  const auto largest_bias = [](auto type) {
    double largest = 0;
    for (const float level : Nf4::levels().of) {
      double sum = 0;
      for (int copy = 0; copy < kernels::kWarpSize && level != 0; ++copy) {
        const float factor = kernels::factor_of_copy(copy);
        CHECK(Bf16::from(factor).widen() == factor);
        sum += decltype(type)::from(level / factor).widen() * factor / level - 1;
      }
      largest = std::max(largest, std::abs(sum) / kernels::kWarpSize);
    }
    return largest;
  };
  CHECK(largest_bias(Bf16{}) < 1e-4);        // A single rounding may be off by 3.9e-3.
  CHECK(largest_bias(F16{}) < 4.9e-4 / 20);  // And here by 4.9e-4.
}

TEST_CASE("the panels of a transposed product shrink to the memory limit") {
  for (const int gpu : {fake::kA100, fake::kH100}) {
    const Session session(create_context({formatted("cuda:{}", gpu), "6MiB", "", KERNLET_PLUGIN_FOLDER}));
    CHECK_FALSE(launches_of(session, {.mnk = {300, 4096, 4096}, .flags = KL_MATMUL_TRANSPOSE}).empty());
    CHECK(memory_of(session.context()).peak <= 6 << 20);
  }
}

}  // namespace kernlet::test
