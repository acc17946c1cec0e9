#include <kernlet/files.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "tests/support/checkpoints.hpp"

namespace kernlet::test {
namespace {

struct Close {
  void operator()(kl_file* file) const { kl_file_close(file); }
};

std::unique_ptr<kl_file, Close> open(const std::string& path) {
  kl_file* file = nullptr;
  kl::check(kl_file_open(path.c_str(), nullptr, &file));
  return std::unique_ptr<kl_file, Close>(file);
}

HostArray decode(kl_file* file, const char* name, int32_t dtype = KL_F32) {
  auto q = sized<kl_quantized>();
  kl::check(kl_file_quantized(file, name, &q));
  return dequantize_on_host(cpu_context().get(), q, dtype);
}

}  // namespace

TEST_CASE("a file lists its tensors, and hands them out ready for the core") {
  const auto file = open(golden("awq"));
  uint64_t count = 0;
  REQUIRE(kl_file_count(file.get(), &count) == KL_OK);
  CHECK(count == 2);
  auto entry = sized<kl_file_entry>();
  REQUIRE(kl_file_list(file.get(), 1, &entry) == KL_OK);
  CHECK(formatted("{} {} {} {} {}", entry.name, entry.type, shape_text({entry.shape, static_cast<size_t>(entry.rank)}),
                  entry.bytes, entry.flags) == "zeros4.weight int4_grouped [96, 192] 9936 1");

  kl_tensor wanted{};
  REQUIRE(kl_file_tensor(file.get(), "zeros4.decoded", &wanted) == KL_OK);
  for (int round = 0; round < 2; ++round) {
    CHECK(check::relative_error(decode(file.get(), entry.name, KL_F16).tensor(), wanted) == 0);
    CHECK(outcome(kl_file_release(file.get(), entry.name)) == "ok");
  }
}

TEST_CASE("GGUF blocks are the mapping itself, and the metadata keeps its types") {
  const auto file = open(golden("gguf/cases.gguf"));
  auto q = sized<kl_quantized>();
  kl_tensor next{};
  REQUIRE(kl_file_quantized(file.get(), "Q4_K.random", &q) == KL_OK);
  REQUIRE(kl_file_tensor(file.get(), "Q4_K.decoded", &next) == KL_OK);
  CHECK(advance(q.parts[KL_PART_CODES].data, static_cast<int64_t>(q.parts[KL_PART_CODES].bytes)) == next.data);
  const auto described = nlohmann::json::parse(text_from([&](char* json, uint64_t capacity, uint64_t* needed) {
    return kl_file_describe(file.get(), json, capacity, needed);
  }));
  CHECK(described["kind"] == "gguf");
  CHECK(described["metadata"]["sample.words"][1] == "b\n\"c\"");
}

TEST_CASE("FP8 and MXFP4 checkpoints decode, at any alignment") {
  const Folder folder;
  const Bytes twos(size_t{130} * 160, std::byte{0x40});  // In both FP8 types. As MXFP4, 0 and 2.
  const HostArray scales = check::Random(1).normals(KL_BF16, {130});
  const Bytes exponents(size_t{260} * 5, std::byte{128});
  const auto some = [&](const Shape& shape) {
    return stored("BF16", shape, std::span(scales.bytes).first(2 * element_count(shape)));
  };
  const std::string path = save_safetensors(folder / "a", {{"one", stored("F8_E4M3", {130, 160}, twos)},
                                                           {"one_scale", some({})},
                                                           {"rows", stored("F8_E5M2", {130, 160}, twos)},
                                                           {"rows_scale", some({130, 1})},
                                                           {"blocks", stored("F8_E4M3", {130, 160}, twos)},
                                                           {"blocks_scale_inv", some({2, 2})},
                                                           {"experts", stored("F8_E4M3", {2, 65, 160}, twos)},
                                                           {"experts_scale", some({2})},
                                                           {"odd", stored("F8_E4M3", {130, 160}, twos)},
                                                           {"odd_scale", some({3, 3})},
                                                           {"mx_blocks", stored("U8", {260, 5, 16}, twos)},
                                                           {"mx_scales", stored("U8", {260, 5}, exponents)}});
  // One space more in the header moves every tensor to an odd address.
  const std::string contents = read_file(path);
  uint64_t length = 0;
  std::memcpy(&length, contents.data(), sizeof(length));
  const auto file =
      open(write_file(path, safetensors_bytes(contents.substr(8, length) + " ", contents.substr(8 + length))));

  const int64_t last_row = int64_t{129} * 160;
  CHECK(decode(file.get(), "one").at(last_row) == 2 * scales.at(0));
  CHECK(decode(file.get(), "rows").at(last_row + 159) == 2 * scales.at(129));
  CHECK(decode(file.get(), "blocks").at(128) == 2 * scales.at(1));
  CHECK(decode(file.get(), "blocks").at(last_row + 127) == 2 * scales.at(2));
  CHECK(decode(file.get(), "experts").at(int64_t{65} * 160) == 2 * scales.at(1));
  CHECK_THROWS_WITH(decode(file.get(), "odd"), has("fit no block"));
  const HostArray mx = decode(file.get(), "mx");
  CHECK((mx.shape == Shape{260, 160} && mx.at(0) == 0 && mx.at(1) == 4));
}

TEST_CASE("kernlet's own keys are read as they are specified") {
  const Folder folder;
  const uint8_t codes[] = {1, 2, 3, 10, 20, 30};
  const float scales[] = {0.5F, 2};
  const uint8_t zeros[] = {1, 40};
  const int32_t order[] = {2, 0, 1};
  const auto with_state = [&](const std::string& state) {
    return open(save_safetensors(
        folder / "a", {{"w", stored("U8", {6}, std::as_bytes(std::span(codes)))},
                       {"w.scales", stored("F32", {2}, std::as_bytes(std::span(scales)))},
                       {"w.zeros", stored("U8", {2}, std::as_bytes(std::span(zeros)))},
                       {"w.column_order", stored("I32", {3}, std::as_bytes(std::span(order)))},
                       {"w.quant_state.kernlet", stored("U8", {std::ssize(state)}, std::as_bytes(std::span(state)))}}));
  };
  const std::string state =
      R"({"version": 1, "format": "int8_grouped", "dtype": "float16", "shape": [2, 3], "block_size": -1,
                                "scale_dtype": "float32", "zero_points": true, "reordered": true})";
  const float wanted[] = {1, 0, 0.5F, -20, -60, -40};
  CHECK(check::relative_error(decode(with_state(state).get(), "w").tensor(), host_tensor(wanted, KL_F32, {6})) == 0);
  CHECK_THROWS_WITH(with_state(replaced(state, "1,", "2,")), has("newer kernlet"));
  CHECK_THROWS_WITH(with_state(replaced(state, "reordered", "rotated")), has("newer kernlet"));
  CHECK_THROWS_WITH(decode(with_state(replaced(state, "[2, 3]", "[3, 3]")).get(), "w"), has("needs 9 bytes"));
}

TEST_CASE("the file API names a bad argument") {
  const auto file = open(golden("gguf/cases.gguf"));
  kl_file* other = file.get();
  kl_tensor tensor{};
  kl_quantized q{};
  auto entry = sized<kl_file_entry>();
  CHECK_THAT(outcome(kl_file_open("/nowhere", nullptr, &other)),
             has("bad data: kl_file_open: /nowhere: cannot open it"));
  CHECK(other == nullptr);
  CHECK_THAT(outcome(kl_file_open(nullptr, nullptr, &other)), has("path is NULL"));
  auto options = sized<kl_file_options>();
  options.shard_count = 1;
  CHECK_THAT(outcome(kl_file_open(".", &options, &other)), has("options.shards is NULL"));
  CHECK_THAT(outcome(kl_file_copy(file.get(), &tensor, 1, nullptr)), has("to is NULL"));
  CHECK_THAT(outcome(kl_file_count(nullptr, &entry.bytes)), has("file is NULL"));
  CHECK_THAT(outcome(kl_file_list(file.get(), 99, &entry)), has("index is 99"));
  CHECK_THAT(outcome(kl_file_tensor(file.get(), "none", &tensor)), has("invalid") && has("no tensor \"none\""));
  CHECK_THAT(outcome(kl_file_tensor(file.get(), "Q4_0.random", &tensor)), has("is q4_0; kl_file_quantized gives it"));
  CHECK_THAT(outcome(kl_file_quantized(file.get(), "Q4_0.random", &q)), has("q.size is 0"));
  q.size = sizeof(q);
  CHECK_THAT(outcome(kl_file_quantized(file.get(), "input", &q)), has("is f16; kl_file_tensor gives it"));
  REQUIRE(kl_file_open(golden("gguf/q8_k.gguf").c_str(), nullptr, &other) == KL_OK);
  CHECK_THAT(outcome(kl_file_quantized(other, "w", &q)), has("unsupported: kl_file_quantized"));
  kl_file_close(other);
}

}  // namespace kernlet::test
