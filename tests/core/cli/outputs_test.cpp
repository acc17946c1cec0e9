// What the command may replace, and what it does when its input is not what it seems.
#include <filesystem>

#include "core/files/folder.hpp"
#include "core/files/output_folder.hpp"
#include "tests/core/cli/workspace.hpp"

namespace kernlet::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// Also has the model's folder, as "in".
struct Outputs : Workspace {
  std::string in = copy_of_golden("bitsandbytes/tiny_llama_bf16", folder / "in");

  [[nodiscard]] unsigned mode_of(const std::string& name) const {
    return static_cast<unsigned>(fs::status(folder / name).permissions());
  }
  void shell(const std::string& commands) const { REQUIRE(run("--version", commands + " &&").code == 0); }

  // It must fail, and leave the file as it was.
  void check_kept(const std::string& name, const std::string& arguments) const {
    INFO(arguments);
    const std::string before = read_file(folder / name);
    check_failure(arguments + " --force", "it is an input");
    CHECK((read_file(folder / name) == before));
  }

  void save_shards(size_t count) const {
    const HostArray layer(KL_F16, {2, 64});
    std::map<std::string, std::string> index;
    for (size_t i = 0; i < count; ++i) {
      const auto& [name, shard] = *index.emplace(formatted("layers.{}.weight", i), files::shard_name(i, count)).first;
      save_safetensors(in + "/" + shard, {{name, stored(layer)}});
    }
    write_file(in + "/model.safetensors.index.json", files::index_text(index, 0));
    fs::remove(in + "/model.safetensors");
  }
};

}  // namespace

TEST_CASE_METHOD(Outputs, "--force replaces a folder's model and nothing else") {
  shell("cp -r in whole");
  save_shards(3);
  succeed("quantize in out --format nf4");
  shell(
      "mkdir out/runs && echo 1 >out/runs/log && echo 2 >out/lora.safetensors && echo 3 >mine && chmod 750 out &&"
      "chmod 640 out/config.json && ln -sf ../mine out/generation_config.json");
  succeed("quantize whole out --format int8 --force");
  CHECK(files::names_in(folder / "out") ==
        Names{"config.json", "generation_config.json", "lora.safetensors", "model.safetensors", "runs"});
  CHECK(read_file(folder / "out/runs/log") + read_file(folder / "out/lora.safetensors") + read_file(folder / "mine") ==
        "1\n2\n3\n");
  CHECK((mode_of("out") == 0750 && mode_of("out/config.json") == 0640));

  succeed("quantize in out --format fp4 --force");
  CHECK(succeed("inspect out")["shards"] == 3);
  shell("mkdir -m 700 empty");
  succeed("dequantize out empty");
  CHECK(mode_of("empty") == 0700);
}

TEST_CASE_METHOD(Outputs, "only its whole conversion takes an input's place") {
  succeed("quantize model q --format nf4");
  save_npy(folder / "x.npy", check::Random(1).normals(KL_F32, {2, load_array(model, kLayer).shape[1]}));
  write_file(folder / "a.mtx", "%%MatrixMarket matrix array real general\n1 2\n1\n2\n");
  succeed("compress x.npy x.klz --abs 0");
  copy_of_golden("awq", folder / "awq");
  shell("ln -s q link && ln q twin && mkdir view && ln -s ../in/config.json ../in/model.safetensors view");

  const std::string product = formatted("matmul link --tensor {} --input x.npy --output ", kLayer);
  for (const char* output : {"q", "./link", "twin", "x.npy"}) check_kept(output, product + output);
  check_kept("a.mtx", "spmm a.mtx --input x.npy --output a.mtx");
  check_kept("q", formatted("dequantize q q --tensor {}", kLayer));
  check_kept("q", "dequantize link q");
  check_kept("x.klz", "decompress x.klz x.klz --range 0:5");
  check_kept("x.klz", "decompress - x.klz --range 0:5 <x.klz");
  check_kept("awq/config.json", "dequantize awq/model.safetensors awq/config.json");
  check_kept("in/model.safetensors", "quantize in in/model.safetensors --format nf4");
  check_kept("in/model.safetensors", "quantize view in --format nf4");

  succeed("quantize in view --format nf4 --force");  // Only the links go.
  CHECK((read_file(in + "/model.safetensors") == read_file(model)));
  succeed("dequantize q q --force");
  succeed("decompress x.klz x.klz --force");
}

TEST_CASE_METHOD(Outputs, "no output is more open than what it was made from") {
  shell(
      "chmod 644 in/* && mkdir -m 700 closed && echo 1 >closed/notes && echo 2 >key && echo 3 >open &&"
      "chmod 644 closed/notes open && chmod 600 key model && ln -s ../closed/notes ../key ../open in");
  REQUIRE(run("quantize in out --format nf4", "umask 022;").code == 0);
  CHECK((mode_of("out/notes") == 0600 && mode_of("out/key") == 0600));
  CHECK((mode_of("out/open") == 0644 && mode_of("out/model.safetensors") == 0644));
  shell("chmod 644 out/key");
  succeed("quantize in out --format nf4 --force");
  CHECK(mode_of("out/key") == 0600);
  REQUIRE(run("quantize model q --format nf4", "umask 022;").code == 0);
  CHECK(mode_of("q") == 0600);
}

TEST_CASE_METHOD(Outputs, "a model may have more shards than the command has descriptors") {
  save_shards(100);
  REQUIRE(run("quantize in out --format nf4", "ulimit -n 40;").code == 0);
  REQUIRE(run("quantize in out --format int8 --force", "ulimit -n 40;").code == 0);
  CHECK(files::names_in(folder / "out") == files::names_in(in));
  CHECK(succeed("inspect out")["tensors"][99]["format"] == "int8");
}

TEST_CASE_METHOD(Outputs, "an input that is cut short during a run is named") {
  save_npy(folder / "w.npy", HostArray(KL_F32, {8192, 4096}));
  // Waits until the command has opened its output, which has no name yet.
  check_failure(
      "quantize w.npy q --format nf4 & while kill -0 $! && ! ls -l /proc/$!/fd | grep -q -e deleted -e partial;"
      " do :; done; truncate -s 4096 w.npy; wait $!",
      "w.npy: it was cut short while it was open");
}

TEST_CASE_METHOD(Outputs, "a file's kind is told by its contents, and an ending in any letter case") {
  const HostArray values = check::Random(1).normals(KL_F32, {3, 5});
  save_npy(folder / "x.npy", values);
  succeed("compress x.npy packed --abs 0");
  succeed("decompress packed BACK.NPY");
  CHECK((load_array(folder / "BACK.NPY").bytes == values.bytes));
  check_failure("decompress packed back.Safetensors", "writes npy or raw values");
  check_failure("compress model out --dtype f16 --abs 1", "it is a safetensors file");
  check_failure("compress - out --dtype f16 --abs 1", "it is a stream that kernlet has", "cat packed |");
  check_failure(formatted("compress '{}' out --dtype f16 --abs 1", golden("gguf/cases.gguf")), "it is a GGUF file");
  write_file(in + "/OLD.BIN", "PK");
  CHECK(succeed("quantize in out --format nf4")["not_copied"] == Names{"OLD.BIN"});
}

TEST_CASE_METHOD(Outputs, "a fill value that misses the marker does not let it set a relative bound") {
  HostArray field = check::Random(1).normals(KL_F32, {5000});
  save_npy(folder / "whole.npy", field);
  const Finished whole = run("compress whole.npy packed --rel 1e-3 --fill -9999");
  CHECK(whole.code == 0);
  CHECK_THAT(whole.err, has("no value is the fill value -9999"));
  field.set(4000, -999.9F);
  save_npy(folder / "gaps.npy", field);
  for (const char* bound : {"--rel", "--rms"})
    check_failure(formatted("compress gaps.npy out {} 1e-3 --fill -9999", bound), "if -999.9");
  CHECK(succeed("compress gaps.npy out --rel 1e-3 --fill -999.9")["bound"] < 0.01);
}

TEST_CASE_METHOD(Outputs, "names stay text in tables, CSV and usage errors") {
  const HostArray one(KL_F32, {1});
  save_safetensors(folder / "long", {{std::string(5000, 'a'), stored(one)}, {"b", stored(one)}, {"c", stored(one)}});
  CHECK(run("inspect long").out.size() < 5300);
  CHECK_THAT(run("inspect model \"$(printf 'a\\033[2J\\nb')\"").err, has(R"(a\x1b[2J\x0ab)"));
  write_file(folder / "=1+1.smtx", "1, 2, 1\n0 1\n1\n");
  CHECK_THAT(run("bench sparse =1+1.smtx --csv --columns 8").out, has("\n'=1+1"));
}

}  // namespace kernlet::test
