// The command on whole models: folders, shards and GGUF files.
#include <filesystem>

#include "core/files/folder.hpp"
#include "core/files/gguf.hpp"
#include "tests/core/cli/workspace.hpp"

namespace kernlet::test {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string, files::StoredTensor>;

constexpr const char* kIndex = "/model.safetensors.index.json";

// Also has the model's folder, as "in".
struct Models : Workspace {
  std::string in = copy_of_golden("bitsandbytes/tiny_llama_bf16", folder / "in");

  void split_into_shards() const {
    Tensors shards[2];
    std::map<std::string, std::string> index;
    for (const auto& [name, tensor] : open_file(model).tensors) {
      shards[index.size() % 2].emplace(name, tensor);
      index.emplace(name, formatted("model-{}-of-2.safetensors", index.size() % 2 + 1));
    }
    for (const int i : {0, 1}) save_safetensors(formatted("{}/model-{}-of-2.safetensors", in, i + 1), shards[i]);
    write_file(in + kIndex, files::index_text(index, 0));
    fs::remove(in + "/model.safetensors");
  }

  [[nodiscard]] nlohmann::json config_of(const std::string& name) const {
    return nlohmann::json::parse(read_file(folder / name + "/config.json"));
  }

  void check_same_tensors(const std::string& name, const std::string& golden_name) const {
    const files::Checkpoint ours(folder / name);
    const files::Checkpoint theirs(golden(golden_name));
    CHECK(ours.file.metadata == theirs.file.metadata);
    REQUIRE(ours.file.tensors.size() == theirs.file.tensors.size());
    for (const auto& [key, wanted] : theirs.file.tensors) {
      INFO(key);
      const files::StoredTensor& got = ours.file.tensors.at(key);
      CHECK((got.type == wanted.type && got.shape == wanted.shape));
      // Four int8 weights lie at 63.5 steps, where the approximate reciprocal of bitsandbytes' GPU decides.
      CHECK(std::ranges::equal(got.bytes, wanted.bytes, [&](std::byte a, std::byte b) {
        const int sum = static_cast<int8_t>(a) + static_cast<int8_t>(b);
        return a == b || (got.type == "I8" && std::abs(sum) == 63 + 64 &&
                          std::abs(static_cast<int8_t>(a) - static_cast<int8_t>(b)) == 1);
      }));
      CHECK(reinterpret_cast<uintptr_t>(got.bytes.data()) % (files::type_bits(got.type) / 8) == 0);
    }
  }
};

std::map<std::string, nlohmann::json> by_name(const nlohmann::json& report) {
  std::map<std::string, nlohmann::json> tensors;
  for (const auto& tensor : report["tensors"]) tensors[tensor["name"]] = tensor;
  return tensors;
}

}  // namespace

TEST_CASE_METHOD(Models, "quantize writes the folder that transformers writes") {
  write_file(in + "/tokenizer.json", "{}");
  write_file(in + "/empty.txt", "");
  write_file(in + "/pytorch_model.bin", "PK");
  fs::create_directory(in + "/onnx");
  for (const std::string format : {"nf4", "int8"}) {
    const auto report =
        succeed(formatted("quantize in {0}/ --format {0} --no-search {1}", format, format == "nf4" ? "--nested" : ""));
    for (const auto& [name, tensor] : by_name(report))
      CHECK(tensor["kept"].is_null() == name.ends_with("_proj.weight"));
    CHECK(report["not_copied"] == nlohmann::json{"onnx", "pytorch_model.bin"});
    CHECK(files::names_in(folder / format) == std::vector<std::string>{"config.json", "empty.txt",
                                                                       "generation_config.json", "model.safetensors",
                                                                       "tokenizer.json"});
    check_same_tensors(format, "bitsandbytes/tiny_llama_" + format);

    auto config = config_of(format);
    const auto skipped = std::exchange(config["quantization_config"]["llm_int8_skip_modules"], nullptr);
    CHECK(config ==
          nlohmann::json::parse(read_file(golden(formatted("bitsandbytes/tiny_llama_{}/config.json", format)))));
    CHECK(std::ranges::count(skipped, "lm_head") == 1);
    check_failure(formatted("quantize {} again --format fp4", format), "it is quantized already: tensor");

    succeed(formatted("dequantize {} back --force", format));
    CHECK(config_of("back") == config_of("in"));
    CHECK(check::relative_error(load_array(folder / "back", kLayer).tensor(), load_array(model, kLayer).tensor()) <
          (format == "nf4" ? 0.1 : 0.01));
  }
}

TEST_CASE_METHOD(Models, "shards give shards, and what is included or excluded reaches the config") {
  split_into_shards();
  succeed("quantize in out --format nf4 --nested --no-search");
  check_same_tensors("out", "bitsandbytes/tiny_llama_nf4");
  CHECK(succeed(formatted("inspect out{}", kIndex))["shards"] == 2);

  succeed("quantize in out --format fp4 --force --include 'lm_head*' --exclude '*q_proj*'");
  const auto skipped = config_of("out")["quantization_config"]["llm_int8_skip_modules"];
  CHECK(std::ranges::count(skipped, "lm_head") == 0);
  CHECK(std::ranges::count(skipped, "model.layers.0.self_attn.q_proj") == 1);
  CHECK_THAT(run("quantize in out --format fp4 --force --include '*embed*'").err, has("transformers may not load"));
  CHECK(folder.names() == std::vector<std::string>{"in", "model", "out"});
}

TEST_CASE_METHOD(Models, "GPT-2's layers are transposed both ways, and experts are named") {
  const HostArray weights = check::Random(1).normals(KL_F32, {70, 200});
  const HostArray experts(KL_F32, {2, 64, 64});
  save_safetensors(in + "/model.safetensors",
                   {{"h.0.attn.c_attn.weight", stored(weights)}, {"h.0.experts.up_proj", stored(experts)}});
  write_file(in + "/config.json", R"({"model_type": "gpt2"})");
  const auto report = by_name(succeed("quantize in out --format int8"));
  CHECK_THAT(report.at("h.0.experts.up_proj")["kept"].get<std::string>(), has("experts"));
  const HostArray turned = decoded(files::Checkpoint(folder / "out"), "h.0.attn.c_attn.weight");
  REQUIRE(turned.shape == Shape{200, 70});
  CHECK(std::abs(turned.at(199 * 70 + 33) - weights.at(33 * 200 + 199)) < 0.02);
  succeed("dequantize out back");
  CHECK(check::relative_error(load_array(folder / "back", "h.0.attn.c_attn.weight").tensor(), weights.tensor()) < 0.01);
  CHECK(by_name(succeed("quantize in out.safetensors --format int8")).at("h.0.experts.up_proj")["type"] == "int8");
}

TEST_CASE_METHOD(Models, "a folder of compressed-tensors decodes as kernlet's own keys do") {
  // Scales of f16 are the default of our own keys.
  const HostArray weights = check::Random(1).normals(KL_F16, {20, 256});
  const HostArray odd = check::Random(2).normals(KL_F16, {5, 70});
  save_safetensors(in + "/model.safetensors", {{"a.weight", stored(weights)}, {"odd.weight", stored(odd)}});
  for (const auto& [choices, takes_odd] : {std::pair{"int4_grouped", false},
                                           {"int4_grouped --block-size row --zero-points", true},
                                           {"int8_grouped --block-size 32 --zero-points", false},
                                           {"int8_grouped --block-size row", true},
                                           {"fp8_e4m3 --block-size row", true},
                                           {"fp8_e4m3 --block-size tensor", true},
                                           {"fp8_e4m3 --block-size 16x128", true},
                                           {"mxfp4", false}}) {
    INFO(choices);
    succeed(formatted("quantize in out --force --format {}", choices));
    succeed(formatted("quantize in out.safetensors --force --format {}", choices));
    const files::Checkpoint theirs(folder / "out");
    const files::Checkpoint ours(folder / "out.safetensors");
    CHECK(theirs.config.quantization.is_compressed_tensors());
    CHECK(theirs.find("odd.weight").is_quantized() == takes_odd);
    for (const std::string name : {"a.weight", takes_odd ? "odd.weight" : "a.weight"})
      CHECK_NOTHROW(check::expect_same_values(decoded(theirs, name, KL_F32), decoded(ours, name, KL_F32)));
  }
}

TEST_CASE_METHOD(Models, "another format's scales are never quantized") {
  const HostArray floats(KL_BF16, {64, 64});
  for (const auto& [codes, scales] :
       {std::pair{"l.weight", "l.scales"}, {"l.W_q", "l.zero"}, {"l.weight", "l.weight.absmax"}}) {
    save_safetensors(model, {{codes, stored("U8", {64, 128}, floats.bytes)}, {scales, stored(floats)}});
    check_failure("quantize model out --format nf4", formatted("quantized already: tensor \"{}\"", codes));
    check_failure("dequantize model out", "in a layout that kernlet does not read");
  }
  save_safetensors(model, {{"l.weight", stored(floats)}, {"m.weight_scale", stored(floats)}});
  CHECK(by_name(succeed("quantize model out --format nf4 --include '*'")).at("m.weight_scale")["type"] == "bf16");
}

TEST_CASE_METHOD(Models, "a large share that stays unquantized is named") {
  CHECK(run("quantize in plain --format nf4 --exclude '*mlp*'").err.empty());
  const HostArray layer(KL_BF16, {64, 64});
  save_safetensors(in + "/model.safetensors", {{"h.0.o.weight", stored(layer)},
                                               {"h.0.experts.0.up.weight", stored(layer)},
                                               {"h.0.experts.1.up.weight", stored(layer)}});
  CHECK_THAT(run("quantize in out --format nf4 --exclude '*.0.up*'").err,
             has("33% of the model") && has("\"h.0.experts.1.up.weight\": another matrix of its layer's experts"));
  const auto outcome = run("quantize in out --format nf4 --force");
  CHECK_THAT(outcome.out, has("3 of 3 tensors converted"));
  CHECK_THAT(outcome.err, has("bitsandbytes does not; for that, pass --exclude '*.experts.*'"));
}

TEST_CASE_METHOD(Models, "config.json may have a BOM, CRLF and Python's numbers") {
  write_file(in + "/config.json",
             "\xEF\xBB\xBF{\r\n\"limit\": [0.0, Infinity, -Infinity],\r\n\"say\": \"\\\"NaN\"\r\n}\r\n");
  succeed("quantize in out --format nf4");
  succeed("dequantize out back");
  CHECK(read_file(folder / "back/config.json") ==
        "{\n  \"limit\": [\n    0.0,\n    Infinity,\n    -Infinity\n  ],\n  \"say\": \"\\\"NaN\"\n}\n");
}

TEST_CASE_METHOD(Models, "a folder that cannot be converted is refused, and nothing is left behind") {
  const auto refused = [&](const std::string& cause) { check_failure("quantize in out --format nf4", cause); };
  SECTION("shards") {
    split_into_shards();
    const std::string index = read_file(in + kIndex);
    for (const char* outside : {"../model", "/etc/passwd", "a/../../model"}) {
      write_file(in + kIndex, replaced(index, "model-1-of-2.safetensors", outside));
      refused(formatted("it puts tensor \"lm_head.weight\" in \"{}\", which is outside its folder", outside));
    }
    write_file(in + kIndex, replaced(index, "model-1-of", "model-2-of"));
    refused("in model-2-of-2.safetensors, which does not have it");
    write_file(in + kIndex, index);
    const std::string second = in + "/model-2-of-2.safetensors";
    fs::resize_file(second, fs::file_size(second) - 1);
    refused("in/model-2-of-2.safetensors: it is cut short");
    write_file(second, "version https://git-lfs.github.com/spec/v1\n");
    refused("in/model-2-of-2.safetensors: it is a Git LFS pointer");
    write_file(second, read_file(model));
    refused("tensor \"lm_head.weight\" is in in/model-1-of-2.safetensors already");
    fs::remove(second);
    refused("the shard model-2-of-2.safetensors, which holds tensor \"model.embed_tokens.weight\", is missing");
    fs::remove(in + kIndex);
    refused("but no model.safetensors.index.json");
  }
  SECTION("weights") {
    HostArray weights(KL_BF16, {4, 64});
    weights.set(70, 1e5F);
    save_safetensors(in + "/model.safetensors",
                     {{"a.weight", stored(weights)}, {"b.weight_packed", stored("I32", {2, 64}, weights.bytes)}});
    check_failure(
        "quantize in out --format int8",
        "in/model.safetensors: tensor \"a.weight\": kl_quantize: element 70 of the tensor to quantize is too large");
    check_failure("dequantize in out", "\"b.weight_packed\" is i32, in a layout that kernlet does not read");
    fs::rename(in + "/model.safetensors", in + "/pytorch_model.bin");
    refused("pytorch_model.bin, are a pickle");
  }
  SECTION("the config") {
    write_file(in + "/config.json", R"({"quantization_config": {"quant_method": "hqq"}})");
    refused("quantized already");
    write_file(in + "/config.json", "{\n\"a\": 1,}");
    refused("in/config.json: it is not valid JSON at line 2, column 8");
    fs::remove(in + "/config.json");
    refused("it has no config.json");
  }
  SECTION("the output") {
    check_failure("quantize in out --format q4_0", "holds nf4, fp4, int8, int4_grouped");
    check_failure("quantize in out --format nf4", "File too large", "ulimit -f 20;");
    check_failure("quantize in in --format nf4 --force", "the input's own folder");
    check_failure("quantize in . --format nf4 --force", "--force replaces only a folder that holds a model");
    check_failure("quantize in model --format nf4 --force", "it is not a folder");
    check_failure("quantize in nowhere/out --format nf4", "No such file");
    succeed("quantize in out --format nf4");
    refused("pass --force");
    check_failure("quantize in out --format fp4 --force", "File too large", "ulimit -f 20;");
    CHECK(by_name(succeed("inspect out")).at(kLayer)["format"] == "nf4");
  }
}

TEST_CASE_METHOD(Models, "GGUF gives GGUF, with its metadata") {
  const files::TensorFile source = open_file(golden("gguf/cases.gguf"));
  const HostArray values = check::Random(1).normals(KL_F16, {int64_t{8} * 256});
  {
    const std::vector<files::PlannedTensor> plan = {
        {"token_embd.weight", "F16", {8, 256}},           {"blk.0.attn_q.weight", "F16", {8, 256}},
        {"blk.0.attn_k.weight", "F16", {32, 64}},         {"blk.0.attn_v.weight", "F16", {128, 16}},
        {"blk.0.ffn_up_exps.weight", "F16", {2, 4, 256}}, {"blk.0.attn_norm.weight", "F16", {2048}}};
    files::OutputFile file(folder / "f16", false);
    const auto writer = files::gguf_writer(file, plan, source, 1);
    for (const files::PlannedTensor& tensor : plan) writer->append(tensor.name, values.bytes);
    writer->finish();
    file.commit();
  }
  std::vector<std::string> types;
  for (const auto& [name, tensor] : by_name(succeed("quantize f16 q --format q4_k"))) types.push_back(tensor["type"]);
  CHECK(types == std::vector<std::string>{"q5_0", "f16", "q4_k", "f16", "q4_k", "q6_k"});
  const auto metadata = succeed("inspect q")["metadata"];
  CHECK((metadata["general.file_type"] == 14 && metadata["sample.negative"] == -7));
  check_failure("quantize q again --format q8_0", "quantized already");
  check_failure("quantize f16 out --format nf4", "GGUF cannot hold nf4");

  succeed("dequantize q back --dtype f16");
  CHECK(succeed("inspect back")["metadata"]["general.file_type"] == 1);
  CHECK(check::relative_error(load_array(folder / "back", "blk.0.ffn_up_exps.weight").tensor(), values.tensor()) <
        0.08);
  check_failure(formatted("dequantize '{}' out", golden("gguf/q8_k.gguf")), "Q8_K is unsupported");
  CHECK_THAT(run(formatted("inspect '{}'", golden("gguf/q8_k.gguf"))).out,
             has("cannot be decoded: the GGUF type Q8_K"));
  CHECK_THAT(run(formatted("dequantize '{}' w.npy --tensor Q4_1.random", source.path)).err,
             has("stored as NaN or infinity"));
}

#if !KERNLET_SANITIZED
// ulimit -d counts the process's own memory, and not the files that it maps to read.
TEST_CASE_METHOD(Models, "a model passes through less memory than it takes") {
  const HostArray layer(KL_BF16, {1024, 4096});
  Tensors layers;
  for (int i = 0; i < 16; ++i) layers.emplace(formatted("layers.{}.weight", i), stored(layer));
  save_safetensors(in + "/model.safetensors", layers);
  const std::string limit = "ulimit -d 48000; KERNLET_THREADS=1";
  CHECK(run("quantize in out --format int8", limit).code == 0);
  CHECK(run("dequantize out back", limit).code == 0);
}
#endif

}  // namespace kernlet::test
