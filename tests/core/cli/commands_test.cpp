#include "tests/core/cli/workspace.hpp"

namespace kernlet::test {

TEST_CASE_METHOD(Workspace, "dequantize goes back, and matmul agrees with it") {
  succeed("quantize model q --format nf4 --block-size 32 --include '*embed*' --exclude '*q_proj*'");
  std::map<std::string, nlohmann::json> listed;
  const auto listing = succeed("inspect q");
  for (const auto& tensor : listing["tensors"]) listed[tensor["name"]] = tensor;
  CHECK(listed.at(kLayer)["block_size"] == 32);
  CHECK(listed.at("model.embed_tokens.weight")["format"] == "nf4");
  CHECK(listed.at("model.layers.0.self_attn.q_proj.weight")["format"].is_null());

  succeed("dequantize q back");
  CHECK(open_file(folder / "back").tensors.size() == open_file(model).tensors.size());
  CHECK((load_array(folder / "back", "model.norm.weight").bytes == load_array(model, "model.norm.weight").bytes));
  CHECK(check::relative_error(load_array(folder / "back", kLayer).tensor(), load_array(model, kLayer).tensor()) < 0.1);

  succeed(formatted("dequantize q w.npy --tensor {} --dtype f32", kLayer));
  const HostArray weights = load_array(folder / "w.npy");
  const HostArray bias = load_array(model, "model.norm.weight");
  for (const int32_t dtype : {KL_F32, KL_F16}) {
    const HostArray input = check::Random(1).normals(dtype, {3, weights.shape[1]});
    save_npy(folder / "x.npy", input);
    succeed(formatted("matmul q --tensor {} --input x.npy --output y.npy --bias model.norm.weight --force", kLayer));
    const HostArray output = load_array(folder / "y.npy");
    CHECK(output.dtype == dtype);
    CHECK_NOTHROW(check::ExactProduct(input, weights, &bias).expect_close(output));
  }
}

TEST_CASE_METHOD(Workspace, "every format with an encoder is stored, listed, decoded and multiplied") {
  const HostArray weights = check::Random(1).normals(KL_F16, {130, 256}, 0.02F);
  const HostArray input = check::Random(2).normals(KL_F32, {3, 256});
  save_npy(folder / "w.npy", weights);
  save_npy(folder / "x.npy", input);
  // The error on normal numbers, which a wrong scale or rounding would raise.
  const std::pair<const char*, double> cases[] = {{"nf4", 0.092},
                                                  {"fp4 --nested", 0.12},
                                                  {"map8 --block-size 256", 0.0098},
                                                  {"int8", 0.0065},
                                                  {"int4_grouped", 0.103},
                                                  {"int4_grouped --block-size 32 --zero-points", 0.078},
                                                  {"int8_grouped --block-size row", 0.0064},
                                                  {"fp8_e4m3 --block-size tensor", 0.0265},
                                                  {"fp8_e4m3 --block-size 128x128", 0.0265},
                                                  {"fp8_e5m2", 0.052},
                                                  {"mxfp4", 0.115},
                                                  {"q4_0", 0.084},
                                                  {"q4_1", 0.077},
                                                  {"q5_0", 0.042},
                                                  {"q5_1", 0.037},
                                                  {"Q8_0", 0.0053},
                                                  {"q4_k", 0.069},
                                                  {"q5_k", 0.035},
                                                  {"q6_k", 0.016}};
  for (const auto& [format, usual] : cases) {
    INFO(format);
    const double error =
        succeed(formatted("quantize w.npy q --force --no-search --format {}", format))["tensors"][0]["error"];
    INFO(error);
    CHECK(std::abs(error / usual - 1) < 0.05);
    CHECK(succeed("inspect q")["tensors"][0]["format"] == lower_case(split(format, ' ')[0]));
    succeed("dequantize q back.npy --dtype f32 --force");
    const HostArray back = load_array(folder / "back.npy");
    CHECK(std::abs(check::relative_error(back.tensor(), weights.tensor()) - error) < 1e-6);
    succeed("matmul q --input x.npy --output y.npy --force");
    CHECK_NOTHROW(check::ExactProduct(input, back, nullptr).expect_close(load_array(folder / "y.npy")));
  }
}

TEST_CASE_METHOD(Workspace, "an output appears whole or not at all") {
  const std::string original = read_file(model);
  check_failure("quantize model model --format nf4", "pass --force");
  check_failure("quantize model model --format nf4 --force", "File too large", "ulimit -f 20;");
  check_failure("quantize model nowhere/out --format nf4", "No such file");
  check_failure("quantize model . --format nf4 --force", "not a regular file");
  CHECK(read_file(model) == original);
  succeed("quantize model model --format nf4 --force");
  CHECK(folder.names() == std::vector<std::string>{"model"});
  check_failure("quantize model again --format nf4", "quantized already");
}

TEST_CASE_METHOD(Workspace, "a kill halfway leaves the old file and nothing else") {
  const std::string original = read_file(save_npy(folder / "w.npy", HostArray(KL_F32, {8192, 4096})));
  // Waits until the command has opened its output, which has no name yet.
  const Finished finished =
      run("quantize w w --format nf4 --force & while kill -0 $! && ! ls -l /proc/$!/fd | grep -q -e deleted -e partial;"
          " do :; done; kill -9 $!; wait $!",
          "mv w.npy w;");
  CHECK(finished.code == 128 + 9);
  CHECK(folder.names() == std::vector<std::string>{"model", "w"});
  CHECK((read_file(folder / "w") == original));
}

TEST_CASE_METHOD(Workspace, "a memory limit is obeyed, or refused by name") {
  for (const char* limit : {"abc", "-1", "0"}) {
    const Finished finished = run(formatted("demo --memory-limit {}", limit));
    CHECK(finished.code == 2);
    CHECK_THAT(finished.err, has(formatted("--memory-limit: it is \"{}\"", limit)));
    check_failure("demo", formatted("KERNLET_MEMORY_LIMIT is \"{}\"", limit),
                  formatted("KERNLET_MEMORY_LIMIT={}", limit));
  }
  save_npy(folder / "w.npy", check::Random(1).normals(KL_F32, {300, 1000}));
  check_failure("quantize w.npy small --format nf4 --nested --memory-limit 100", "65536 bytes would do");
  succeed("quantize w.npy small --format nf4 --nested --memory-limit 2KiB");
  succeed("quantize w.npy whole --format nf4 --nested");
  CHECK((read_file(folder / "small") == read_file(folder / "whole")));
  CHECK_THAT(succeed("bench --memory-limit 4MB --format nf4")["notes"].dump(),
             has("Left out matmul at 4096x4096") && has("rows to quantize"));
}

TEST_CASE_METHOD(Workspace, "bad requests name the cause") {
  HostArray weights = check::Random(1).normals(KL_F32, {4, 64}, 1e6);
  save_npy(folder / "w.npy", weights);
  succeed("quantize w.npy q --format nf4");
  weights.set(70, float_from_bits(kInfinityBits));
  save_npy(folder / "inf.npy", weights);
  save_npy(folder / "short.npy", HostArray(KL_F32, {63}));
  write_file(folder / "f64.npy",
             npy_bytes("{'descr': '<f8', 'fortran_order': False, 'shape': (64,)}", std::string(512, '\0')));

  check_failure("quantize inf.npy out --format nf4", "inf.npy: tensor \"weight\": kl_quantize: element 70 ");
  check_failure("quantize w.npy out --format q4_1",
                "w.npy: tensor \"weight\": kl_quantize: element 0 of the tensor to quantize is too large");
  check_failure("quantize w.npy out.gguf --format q4_1", "made only from another");
  check_failure("quantize short.npy out --format nf4", "nothing to quantize");
  check_failure("quantize model out --format nf4 --exclude embed", "no tensor matches \"embed\"");
  check_failure("dequantize model out", "no quantized tensor");
  check_failure("dequantize q out --dtype f16", "too large for f16");
  check_failure("matmul q --input short.npy --output y.npy", "it has shape [63]; expected [..., 64]");
  check_failure("matmul q --input f64.npy --output y.npy", "pass --dtype f32");
  check_failure("matmul q --tensor other --input w.npy --output y.npy", "no tensor \"other\"");
  check_failure(formatted("matmul model --tensor {} --input w.npy --output y.npy", kLayer),
                "is plain bf16, not quantized");
  CHECK(succeed("matmul q --input f64.npy --output y.npy --dtype f32")["shape"] == std::vector{4});
}

TEST_CASE_METHOD(Workspace, "wrong usage exits with 2") {
  for (const char* arguments :
       {"", "frobnicate", "inspect", "quantize model out", "quantize model out --format nf5", "demo --device gpu",
        "quantize model out --format nf4 --block-size 48", "quantize model out --format iq2_s",
        "quantize model out --format int8 --nested", "quantize model out --format nf4 --block-size 128x128",
        "quantize model out --format fp8_e4m3 --block-size x", "bench --shape 12", "bench --tokens 0"}) {
    INFO(arguments);
    const Finished finished = run(arguments);
    CHECK(finished.code == 2);
    CHECK_FALSE(finished.err.empty());
  }
  CHECK(run("--help").code == 0);
}

TEST_CASE_METHOD(Workspace, "names from a file reach the terminal as plain text") {
  write_file(folder / "odd",
             safetensors_bytes(R"({"a\u001b[2J": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})", "x"));
  CHECK_THAT(run("inspect odd").out, has(R"(a\x1b[2J)"));
  CHECK(succeed("inspect odd")["tensors"][0]["name"] == "a\x1b[2J");
}

TEST_CASE_METHOD(Workspace, "demo and bench report checked results") {
  const auto demo = succeed("demo");
  CHECK(demo["matmul"]["error"] < 1e-3);
  CHECK(demo["compress"]["ratio"] > 5);
  const auto bench = succeed("bench --shape 40x64 --tokens 1,3 --dtype f16 --every-kernel --megabytes 1");
  CHECK(bench["compress"].size() == 2);
  CHECK(bench["matmul"].size() >= 6);
  CHECK(bench["quantize"].size() == 35);
  for (const auto& row : bench["matmul"]) CHECK(row["error"] < 1e-3);
}

TEST_CASE_METHOD(Workspace, "bench --report writes a page of results and selftest, and replaces none unasked") {
  CHECK(run("bench optimize --report").out == "Wrote kernlet-report.txt\n");
  const std::string page = read_file(folder / "kernlet-report.txt");
  CHECK_THAT(page, has("on the CPU") && has("passed, 0 failed") && has("adamw") && !has("Matmul"));
  check_failure("bench optimize --report", "pass --force");
  CHECK(succeed("bench optimize --report other.txt")["failed"] == 0);
  CHECK_THAT(read_file(folder / "other.txt"), has("adamw"));
  check_failure("tune", "the CPU needs no tuning");
}

}  // namespace kernlet::test
