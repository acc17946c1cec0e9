// What a config's keys, and a layer's other tensors, do to the decoded values.
#include <filesystem>

#include "tests/support/checkpoints.hpp"

namespace kernlet::test {
namespace {

// An FP8 layer [96, 192] whose codes are all 2.
struct Fp8Layer {
  Folder folder;
  Bytes twos = Bytes(size_t{96} * 192, std::byte{0x40});
  HostArray numbers = [] {
    HostArray values(KL_F32, {1000});
    for (int i = 0; i < values.count(); ++i) values.set(i, static_cast<float>(1 + i % 8));
    return values;
  }();
  std::map<std::string, files::StoredTensor> tensors = {{"l.weight", stored("F8_E4M3", {96, 192}, twos)}};

  // 1, 2, 3 and so on.
  void add(const std::string& key, const Shape& shape) {
    tensors.insert_or_assign(key, stored("F32", shape, std::span(numbers.bytes).first(4 * element_count(shape))));
  }
  void configure(const std::string& settings) const {
    write_file(folder / "config.json", formatted(R"({{"quantization_config": {{{}}}}})", settings));
  }
  [[nodiscard]] float at(int64_t row, int64_t column) const {
    const files::Checkpoint file(save_safetensors(folder / "model.safetensors", tensors));
    return decoded(file, "l.weight", KL_F32).at(row * 192 + column);
  }
};

}  // namespace

TEST_CASE_METHOD(Fp8Layer, "FP8 scales are found under each tool's key") {
  for (const char* key : {"l.weight_scale", "l.weight_scale_inv", "l.scale_weight", "l.scale", "l.qscale_weight"}) {
    add(key, {96});
    CHECK(at(3, 100) == 8);
    tensors.erase(key);
  }
  add("l.weight_scale", {96});
  add("l.scale_weight", {});
  CHECK_THROWS_WITH(at(0, 0), has("may be its scales"));
}

TEST_CASE_METHOD(Fp8Layer, "GPTQModel's FP8 scales divide") {
  add("l.weight_scale_inv", {96});
  numbers.set(3, 4096);
  CHECK_THROWS_WITH(at(3, 0), has("put its config.json beside it"));
  const std::string settings = R"("quant_method": "fp8", "weight_scale_method": "row")";
  configure(settings + R"(, "weight_scale_semantics": "inverse")");
  CHECK(at(3, 0) == 2.0F / 4096);
  configure(settings + R"(, "weight_scale_semantics": "squared")");
  CHECK_THROWS_WITH(at(3, 0), has("\"weight_scale_semantics\" is \"squared\""));
  configure(R"("quant_method": "fp8")");
  CHECK(at(3, 0) == 8192);
  write_file(folder / "quantize_config.json", "{" + settings + "}");
  CHECK(at(3, 0) == 2.0F / 4096);
}

TEST_CASE_METHOD(Fp8Layer, "FP8's block is the config's, wherever that states it") {
  add("l.weight_scale", {1, 2});
  CHECK(at(0, 100) == 2);
  for (const char* settings :
       {R"("quant_method": "fp8", "weight_block_size": [96, 96])",
        R"("quant_method": "fp8", "dynamic": {"+:l": {"weight_block_size": [96, 96]}}, "weight_block_size": [32, 32])",
        R"("quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"block_structure": [96, 96]},
           "input_activations": {"group_size": 128, "type": "float", "symmetric": false}}})"}) {
    configure(settings);
    CHECK(at(0, 100) == 4);
  }
  write_file(folder / "config.json", R"({"llm_config": {"quantization_config": {"weight_block_size": [96, 96]}}})");
  CHECK(at(0, 100) == 4);
  configure(R"("dynamic": {"+:l": {"weight_block_size": [96, 96]}}, "weight_block_size": [128, 128])");
  CHECK_THROWS_WITH(at(0, 0), has("more than one of the config's blocks"));

  const Bytes exponents(size_t{96} * 6, std::byte{120});
  tensors.insert_or_assign("l.weight_scale", stored("U8", {96, 6}, exponents));
  configure(R"("config_groups": {"g": {"weights": {"type": "float", "strategy": "group", "group_size": 32}}})");
  CHECK(at(95, 191) == 1.0F / 64);
}

TEST_CASE_METHOD(Fp8Layer, "a key that may change the arithmetic is refused by name") {
  add("l.weight_scale", {});
  const std::pair<const char*, const char*> cases[] = {
      {R"("rotation": "hadamard")", "\"rotation\" is \"hadamard\""},
      {R"("weight_shift": 0)", "\"weight_shift\" is 0, which kernlet does not know"},
      {R"("quant_method": "fp8_lut")", "\"quant_method\" is \"fp8_lut\""},
      {R"("weight_block_size": [128])", "\"weight_block_size\""},
      {R"("dynamic": {"l": {"permute": true}})", "\"dynamic.l.permute\""},
      {R"("config_groups": {"g": {"weights": {"symmetric": false}}})", "\"config_groups.g.weights.symmetric\""},
      {R"("transform_config": {"config_groups": {"r": {"apply": [{"location": "input"}]}}})", "\"transform_config\""},
      {R"("sparsity_config": {"format": "sparse-24-bitmask"})", "\"sparsity_config\""},
      {R"("algo_config": [{"name": "awq"}, {"name": "rotation"}])", "\"algo_config\""}};
  for (const auto& [settings, cause] : cases) {
    configure(settings);
    CHECK_THROWS_WITH(at(0, 0), has("config.json") && has(cause));
  }
  configure(R"("quant_method": "fp8")");
  write_file(folder / "quantize_config.json", R"({"quant_method": "fp8", "rotation": "random"})");
  CHECK_THROWS_WITH(at(0, 0), has("quantize_config.json") && has("rotation"));
  std::filesystem::remove(folder / "quantize_config.json");
  for (const char* key : {"l.pre_quant_scale", "l.weight_zero_point", "l.weight_scale_2"}) {
    add(key, {1});
    CHECK_THROWS_WITH(at(0, 0), has(key));
    tensors.erase(key);
  }
}

TEST_CASE_METHOD(Fp8Layer, "keys that leave the weights alone are accepted") {
  add("l.weight_scale", {});
  for (const char* settings :
       {R"("quant_method": "fp8", "activation_scheme": "static", "fmt": "e4m3", "ignored_layers": ["lm_head"],
           "rotation": null, "of_a_later_release": false, "weight_block_size": null)",
        R"("quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0)",
        R"("quant_method": "modelopt", "quant_algo": "FP8", "producer": {"name": "modelopt"})",
        R"("quant_method": "compressed-tensors", "version": "0.21.0", "sparsity_config": {"format": "dense"},
           "transform_config": {"config_groups": {"r": {"apply": [{"location": "weight_input"}]}}})"}) {
    configure(settings);
    CHECK(at(0, 0) == 2);
  }
}

TEST_CASE("GPTQ and AWQ configs are read as their tools write them") {
  const auto read = [](const std::string& settings) {
    const std::string text = formatted(R"({{"text_config": {{"quantization_config": {{{}}}}}}})", settings);
    return files::read_config({"config.json", text}).quantization;
  };
  const std::string gptq = R"("quant_method": "gptq", "bits": 4, "group_size": 128, "damp_percent": 0.01,
      "desc_act": true, "model_file_base_name": "model", "exllama_config": {"version": 1}, "pack_dtype": "int32",
      "autoround_version": "0.16.1", "iters": 200, "dynamic": {"-:lm_head": {}, "+:mlp": {"group_size": 32}})";
  CHECK(read(gptq).problem.empty());
  CHECK(read(gptq).group_sizes == std::set<int64_t>{32, 128});
  CHECK_FALSE(read(gptq + R"(, "meta": {"quantizer": ["optimum:1.23", "auto_gptq:0.7.1"]})").by_gptqmodel);
  CHECK(read(gptq + R"(, "meta": {"quantizer": ["optimum:2.3", "gptqmodel:7.0.0"]})").by_gptqmodel);
  CHECK(read(gptq + R"(, "meta": {"quantizer": "gptqmodel:0.9.0"})").by_gptqmodel);
  CHECK(read(R"("w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": true)").layout == "gemm");
  CHECK(read(R"("quant_method": "awq", "format": "gemv")").layout == "gemv");
  CHECK(read(R"("quant_method": "awq", "version": "gemm", "backend": "llm-awq")").layout == "llm-awq");
  CHECK_THAT(read(R"("quant_method": "awq", "pack_method": "order")").problem, has("pack_method"));
}

}  // namespace kernlet::test
