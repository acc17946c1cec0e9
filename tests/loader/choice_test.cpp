#include <sys/stat.h>

#include "tests/support/machine.hpp"

namespace kernlet::test {
namespace {

void install_all(const Machine& machine) {
  machine.install("kernlet-sm75.so", stub_plugin("sm75", "7.5"));
  machine.install("kernlet-sm80.so", stub_plugin("sm80", "8.0+"));
  machine.install("kernlet-sm89.so", stub_plugin("sm89", "8.9"));
  machine.install("kernlet-sm90.so", stub_plugin("sm90", "9.0", "a_later_key=1\n"));
}

std::string advice_for(const nlohmann::json& doctor, int gpu) { return doctor["devices"][gpu]["advice"]; }

}  // namespace

TEST_CASE("each GPU gets its own plugin, an exact one before a compatible one") {
  const Machine machine("gpus=7.5,8.0,8.6,8.9,9.0");
  install_all(machine);
  const auto doctor = machine.doctor();
  const char* wanted[] = {"sm75", "sm80", "sm80", "sm89", "sm90"};
  for (int gpu = 0; gpu < 5; ++gpu) {
    CHECK(doctor["devices"][gpu]["plugin"] == wanted[gpu]);
    CHECK(doctor["devices"][gpu]["advice"].is_null());
    CHECK(doctor["devices"][gpu]["not_chosen"].size() == 3);
    const Finished finished = machine.multiply(formatted("cuda:{}", gpu), "STUB_ANNOUNCE=1");
    CHECK_THAT(finished.out, has(formatted(R"("backend": "{}")", wanted[gpu])));
    CHECK(finished.err == formatted("loaded name={}\n", wanted[gpu]));
  }
  for (const auto& plugin : doctor["plugins"]) CHECK(plugin["problem"].is_null());
  CHECK_THAT(machine.multiply("cuda:5").err, has("there is no cuda:5"));
}

TEST_CASE("GPUs that no plugin serves are told why") {
  const Machine machine("gpus=6.0,8.7i,11.0i,8.9,12.1i");
  install_all(machine);
  const auto doctor = machine.doctor();
  CHECK_THAT(advice_for(doctor, 0), has("too old"));
  CHECK_THAT(advice_for(doctor, 1), has("install the package kernlet-sm87"));
  CHECK_THAT(doctor["devices"][1]["not_chosen"][1]["reason"].get<std::string>(), has("an integrated 8.7"));
  CHECK_THAT(advice_for(doctor, 2), has("install the package kernlet-jit"));
  CHECK_THAT(advice_for(doctor, 4), has("install the package kernlet-sm120"));  // A GB10 is no Tegra.
  CHECK(doctor["devices"][0]["install"].is_null());
  CHECK(doctor["devices"][1]["install"] == "make build CMAKE_FLAGS=-DKERNLET_PLUGINS=sm87");
  CHECK(doctor["devices"][3]["install"].is_null());
  CHECK_THAT(machine.multiply("auto").out, has(R"("device": "cuda:3")"));
}

TEST_CASE("a missing or wrong plugin names the package") {
  const Machine machine("gpus=8.6");
  machine.check_refusal("there is no plugin in " + machine.plugins().path(), "install the package kernlet-sm80");
  machine.install("kernlet-sm90.so", stub_plugin("sm90", "9.0"));
  machine.check_refusal("fits none of the plugins", "install the package kernlet-sm80");
  CHECK_THAT(machine.doctor()["plugins"][0]["problem"].get<std::string>(), has("built for compute capability 9.0"));
}

TEST_CASE("a file that is no usable plugin is refused without being run") {
  const Machine machine("gpus=9.0");
  const std::string whole = stub_plugin("sm90", "9.0");
  std::string foreign = whole;
  foreign[18] = 21;  // e_machine: PowerPC
  const std::pair<std::string, std::string> cases[] = {
      {"", "cut short"},
      {whole.substr(0, 40), "cut short"},
      {whole.substr(0, whole.size() / 2), "cut short"},
      {whole.substr(0, whole.size() - 1), "cut short"},
      {"<html>404</html>", "not a shared library"},
      {foreign, "another kind of processor"},
      {read_file(KERNLET_LIBRARY), "not a kernlet plugin"},
      {stub_plugin("sm90", "9.0", "abi=1\n"), "plugin ABI 1 and this core has ABI 4; upgrade the plugin"},
      {stub_plugin("sm90", "9.0", "abi=5\n"), "plugin ABI 5 and this core has ABI 4; upgrade the core"},
      {stub_plugin("sm90", "9.0", "version=7.1.0\n"), "it is of version 7.1.0 and the core of"},
      {stub_plugin("sm90", "9.0", "min_driver=soon\n"), "record is damaged"}};
  for (const auto& [contents, cause] : cases) {
    machine.install("kernlet-sm90.so", contents);
    CHECK_THAT(machine.doctor()["plugins"][0]["problem"].get<std::string>(), has(cause));
    machine.check_refusal(cause, "kernlet-sm90");
  }
}

TEST_CASE("a plugin that fails to open gives way to the next") {
  const Machine machine("gpus=8.9");
  machine.install("kernlet-sm89.so", stub_plugin("sm89", "8.9", "test=other_abi\n"));
  machine.check_refusal("does not offer plugin ABI 4", "from one release");
  machine.install("kernlet-sm89.so", stub_plugin("sm89", "8.9", "test=refuse\n"));
  machine.install("kernlet-sm80.so", stub_plugin("sm80", "8.0+"));
  const Finished finished = machine.multiply("cuda");
  CHECK_THAT(finished.out, has(R"("backend": "sm80")"));
  CHECK_THAT(finished.err, has("it does not like this GPU"));
}

TEST_CASE("KERNLET_PLUGIN is obeyed or fails") {
  const Machine machine("gpus=8.9");
  install_all(machine);
  CHECK_THAT(machine.multiply("auto", "KERNLET_PLUGIN=sm80").out, has(R"("backend": "sm80")"));
  CHECK_THAT(machine.multiply("auto", "KERNLET_PLUGIN=" + machine.plugins() / "kernlet-sm80.so").out,
             has(R"("backend": "sm80")"));
  const std::pair<const char*, const char*> refusals[] = {{"sm90", "built for compute capability 9.0"},
                                                          {"sm91", "no plugin named \"sm91\""},
                                                          {"/nowhere/a.so", "cannot be opened"}};
  for (const auto& [plugin, cause] : refusals) {
    const Finished finished = machine.multiply("auto", formatted("KERNLET_PLUGIN={}", plugin));
    CHECK(finished.code == 1);
    CHECK_THAT(finished.err, has(cause));
  }
}

TEST_CASE("doctor says whether an install covers GPUs that are not at hand") {
  const Machine machine("this setting=would end the process");
  machine.install("kernlet-sm80.so", stub_plugin("sm80", "8.0+", "min_driver=12040\n"));
  for (const char* driver : {"12.4", "13", "550", "575.57.08", "600.1"}) {
    CHECK(machine.run(formatted("doctor --gpus 8.0,sm_86,SM89 --driver {}", driver)).code == 0);
  }
  const Finished old = machine.run("doctor --gpus 8.6 --driver 535.183.01");
  CHECK(old.code == 1);
  CHECK_THAT(old.out, has("release 550") && has("this one is for CUDA 12.2"));
  CHECK_THAT(old.out, !has("to install it"));
  const Finished mixed = machine.run("doctor --gpus 7.5,8.6,8.7 --driver 580 --json");
  const auto doctor = nlohmann::json::parse(mixed.out);
  CHECK(mixed.code == 1);
  CHECK_THAT(mixed.err, has("2 of 3 GPUs would have no plugin"));
  CHECK_THAT(advice_for(doctor, 0), has("kernlet-sm75"));
  CHECK(doctor["devices"][1]["plugin"] == "sm80");
  for (const char* arguments :
       {"--gpus T4 --driver 550", "--gpus 8 --driver 550", "--gpus 8.6 --driver new", "--gpus 8.6", "--driver 550"}) {
    CHECK(machine.run(formatted("doctor {}", arguments)).code == 2);
  }
  CHECK(Machine("gpus=").run("doctor --check").code == 1);
}

TEST_CASE("empty entries of the plugin path do not mean the working directory") {
  const Machine machine("gpus=9.0");
  install_all(machine);
  const Finished finished =
      machine.run("doctor --json", formatted("KERNLET_PLUGIN_PATH=:/nowhere: env -C '{}'", machine.plugins().path()));
  CHECK(nlohmann::json::parse(finished.out)["plugins"].empty());
}

TEST_CASE("odd entries in the plugin folder neither block nor garble doctor") {
  const Machine machine("gpus=9.0");
  REQUIRE(mkfifo((machine.plugins() / "a.so").c_str(), 0600) == 0);
  machine.install("b\x1b[31m\xff\".so", "text");
  const auto plugins = machine.doctor()["plugins"];
  CHECK_THAT(plugins[0]["problem"].get<std::string>(), has("not a regular file"));
  CHECK_THAT(plugins[1]["path"].get<std::string>(), has(R"(b\x1b[31m\xff".so)"));
}

}  // namespace kernlet::test
