#include "tests/support/machine.hpp"

namespace kernlet::test {

TEST_CASE("a missing or unloadable driver is explained", "[may_skip]") {
  const Machine machine("");
  write_file(machine.driver_path(), "a placeholder");
  const auto doctor = machine.doctor();
  if (!doctor["driver"]["path"].is_null()) SKIP_CASE("this machine has a real driver in a fallback folder");
  CHECK(doctor["driver"]["version"].is_null());
  CHECK(doctor["devices"].empty());
  machine.check_refusal("no NVIDIA driver was found", "install the NVIDIA driver", false);
}

TEST_CASE("the toolkit's stub is named by its path") {
  const Machine machine("init=34");
  CHECK_THAT(machine.doctor()["driver"]["error"].get<std::string>(), has("stub"));
  machine.check_refusal(machine.driver_path() + " is the CUDA toolkit's stub", "LD_LIBRARY_PATH");
}

TEST_CASE("a library of the driver's name that is no driver is refused") {
  const Machine machine("");
  write_file(machine.driver_path(), read_file(KERNLET_STUB_PLUGIN));
  machine.check_refusal("lacks cuDriverGetVersion", "reinstall the driver");
}

TEST_CASE("each way that a driver fails to start has its remedy") {
  Machine("gpus=").check_refusal("finds no GPU", "CUDA_VISIBLE_DEVICES", false);
  Machine("init=803").check_refusal("does not match the NVIDIA kernel module", "reboot");
  Machine("init=804").check_refusal("forward-compatibility", "cuda-compat");
  Machine("init=3").check_refusal("forked", "spawn");
  Machine("init=999").check_refusal("(999)", "nvidia-smi");
}

TEST_CASE("a driver too old for the plugin is refused from the record") {
  const Machine machine("driver=12020;gpus=8.6;load=200");
  machine.install("kernlet-sm80.so", stub_plugin("sm80", "8.0+", "min_driver=12040\n"));
  const auto doctor = machine.doctor();
  CHECK(doctor["driver"]["version"] == "12.2");
  CHECK(doctor["devices"][0]["plugin"].is_null());
  CHECK_THAT(doctor["devices"][0]["advice"].get<std::string>(), has("CUDA 12.4") && has("550"));
  CHECK_THAT(doctor["plugins"][0]["problem"].get<std::string>(), has("CUDA 12.4"));
  machine.check_refusal("CUDA 12.4 or later (release 550", "update the NVIDIA driver");
}

TEST_CASE("a CUDA 11 driver still lists its GPUs") {
  const Machine machine("driver=11080;gpus=7.5");
  CHECK(machine.doctor()["devices"][0]["compute_capability"] == "7.5");
  machine.check_refusal("kernlet-sm75", "release 525");
}

TEST_CASE("the CPU is used without touching the driver") {
  const Machine machine("this setting=would end the process");
  CHECK(machine.multiply("cpu").code == 0);
  CHECK(machine.multiply("auto", "KERNLET_DEVICE=cpu").code == 0);
  CHECK(machine.multiply("auto").code != 0);
}

}  // namespace kernlet::test
