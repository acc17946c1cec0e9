// How the jit plugin finds its compiler and keeps its cache, with a stub for NVRTC. No kernel is compiled or run here.
#include <filesystem>
#include <future>

#include "tests/support/machine.hpp"

namespace kernlet::test {
namespace {

namespace fs = std::filesystem;

class JitMachine : public Machine {
 public:
  explicit JitMachine(const std::string& description = "gpus=9.0") : Machine(description) {
    install("kernlet-jit.so", read_file(KERNLET_PLUGIN_FOLDER "/kernlet-jit.so"));
  }

  [[nodiscard]] std::string home() const { return home_.path(); }
  [[nodiscard]] std::string cache() const { return home_ / ".cache/kernlet"; }
  [[nodiscard]] std::string variables(const std::string& more = "") const {
    return formatted("HOME='{}' XDG_CACHE_HOME= KERNLET_NVRTC='{}' KERNLET_LOG=info {}", home(), KERNLET_STUB_NVRTC,
                     more);
  }

  // How many units a product compiles.
  [[nodiscard]] int compilations(const std::string& more = "") const {
    const Finished finished = multiply("cuda", variables(more));
    INFO(finished.err);
    REQUIRE_THAT(finished.out, has(R"("backend": "jit")"));
    int count = 0;
    for (const std::string& line : split(finished.err, '\n'))
      count += line.starts_with("kernlet: info: compiling") ? 1 : 0;
    return count;
  }

  [[nodiscard]] std::vector<fs::path> entries() const {
    std::vector<fs::path> files;
    for (const auto& entry : fs::recursive_directory_iterator(cache())) {
      if (entry.is_regular_file()) files.push_back(entry.path());
    }
    return files;
  }

  // Puts a stub of a version such as "12.04" in that folder of the home, and gives its path.
  std::string install_nvrtc(const std::string& folder, const std::string& version) const {
    std::string stub = read_file(KERNLET_STUB_NVRTC);
    stub.replace(stub.find("12.04 is the stub's version"), version.size(), version);
    fs::create_directories(home_ / folder);
    return write_file(home_ / (folder + "/libnvrtc.so." + version.substr(0, 2)), stub);
  }

 private:
  Folder home_;
};

}  // namespace

TEST_CASE("jit serves every GPU from 6.1 on, after any plugin that was built for it") {
  const JitMachine machine("gpus=6.0,6.1,8.6,12.1i,13.0");
  machine.install("kernlet-sm80.so", stub_plugin("sm80", "8.0+"));
  std::vector<nlohmann::json> chosen;
  const nlohmann::json doctor = machine.doctor();
  for (const auto& gpu : doctor["devices"]) chosen.push_back(gpu["plugin"]);
  CHECK(nlohmann::json(chosen).dump() == R"([null,"jit","sm80","jit","jit"])");
}

TEST_CASE("jit compiles only what a call needs, once, into a private folder") {
  const JitMachine machine;
  CHECK(machine.compilations() == 2);  // The other is the kernel that proves the device.
  CHECK(machine.compilations() == 0);
  REQUIRE(machine.entries().size() == 2);
  for (const fs::path& folder : {fs::path(machine.cache()), machine.entries()[0].parent_path()})
    CHECK(fs::status(folder).permissions() == fs::perms::owner_all);

  const std::string other = write_file(machine.home() + "/other.so", read_file(KERNLET_STUB_NVRTC) + "an update");
  CHECK(machine.compilations("KERNLET_NVRTC=" + other) == 2);
  CHECK(machine.compilations("FAKE_CUDA=gpus=8.0") == 2);
  CHECK(machine.compilations("KERNLET_CACHE_PATH=" + machine.home() + "/new/place") == 2);
  CHECK(machine.compilations("XDG_CACHE_HOME=" + machine.home() + "/.cache HOME=") == 0);
}

TEST_CASE("jit mends an entry that is empty, cut, altered or misplaced") {
  const JitMachine machine;
  REQUIRE(machine.compilations() == 2);
  const std::vector<fs::path> entries = machine.entries();
  const std::string whole = read_file(entries[0]);
  for (const std::string& damaged : {std::string(), whole.substr(1), "#" + whole.substr(1), read_file(entries[1])}) {
    write_file(entries[0], damaged);
    CHECK(machine.compilations() == 1);
    CHECK(read_file(entries[0]) == whole);
  }
}

TEST_CASE("jit runs, with one warning, where its cache cannot be written or trusted") {
  const JitMachine machine;
  REQUIRE(machine.compilations() == 2);
  fs::permissions(machine.cache(), fs::perms::all);
  const std::pair<std::string, std::string> cases[] = {{"", "other users can write to"},
                                                       {"KERNLET_CACHE_PATH=/dev/null/cache", "cannot write to"},
                                                       {"HOME=", "no folder for caches"}};
  for (const auto& [variables, cause] : cases) {
    CHECK(machine.compilations(variables) == 2);
    const std::string warnings = machine.multiply("cuda", machine.variables(variables + " KERNLET_LOG=warn")).err;
    CHECK_THAT(warnings, has(cause));
    CHECK(std::ranges::count(warnings, '\n') == 1);
  }
}

TEST_CASE("processes that warm one cache at once leave it whole") {
  const JitMachine machine;
  const auto warm = [&] { return machine.run("doctor --warm", machine.variables()); };
  std::future<Finished> runs[4];
  for (auto& run : runs) run = std::async(std::launch::async, warm);
  for (auto& run : runs) CHECK(run.get().code == 0);
  CHECK_THAT(warm().err, !has("compiling"));
  CHECK(machine.compilations() == 0);
  for (const fs::path& entry : machine.entries()) CHECK(entry.extension() != ".partial");
}

TEST_CASE("jit says why it has no compiler") {
  const JitMachine machine;
  const std::pair<std::string, std::string> cases[] = {
      {"KERNLET_NVRTC=" + machine.home(), "it needs NVRTC"},
      {"KERNLET_NVRTC=/nowhere/libnvrtc.so", "/nowhere/libnvrtc.so does not load"},
      {"KERNLET_NVRTC=" + machine.driver_path(), "is not NVRTC"},
      {"KERNLET_NVRTC=" + machine.install_nvrtc("old", "12.03"), "is version 12.3, and 12.4 or later is needed"},
      {"FAKE_CUDA='gpus=8.6;driver=12020'", "whose PTX is too new for the driver"},
      {"STUB_NVRTC_FAILS=1", "the stub was told to fail"}};
  for (const auto& [variables, cause] : cases) {
    const Finished finished = machine.run("doctor --warm", machine.variables(variables));
    CHECK(finished.code == 1);
    CHECK_THAT(finished.out, has(cause));
  }
}

TEST_CASE("with no tensor cores, NF4 is decoded in panels only for many tokens") {
  const Folder folder;
  const std::string weights = folder / "w.safetensors";
  const std::string floats = save_npy(folder / "w.npy", HostArray(KL_F16, {2048, 1024}));
  REQUIRE(run_command(formatted("quantize '{}' '{}' --format nf4 --device cpu", floats, weights)).code == 0);
  for (const int tokens : {1, 4, 128}) {
    const JitMachine machine("gpus=6.1");
    const std::string x = save_npy(folder / "x.npy", HostArray(KL_F16, {tokens, 1024}));
    const std::string arguments =
        formatted("matmul '{}' --input '{}' --output '{}' --force --device cuda", weights, x, folder / "y.npy");
    const std::string log = machine.run(arguments, machine.variables()).err;
    CHECK_THAT(log, has(tokens <= 4 ? "compiling matmul_dots_table4" : "compiling matmul_warp_tiles"));
    CHECK((log.find("dequantize") != std::string::npos) == (tokens > 4));
  }
}

TEST_CASE("jit takes the newest NVRTC that serves, from toolkits and Python environments") {
  // These minor versions are later than those of any real NVRTC on this machine.
  const std::string places[] = {"system", "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib", "toolkit/lib64"};
  const std::string versions[] = {"12.00", "12.98", "12.97"};
  for (size_t turn = 0; turn < std::size(places); ++turn) {
    const JitMachine machine("gpus=6.1;driver=12040");
    for (size_t i = 0; i < std::size(places); ++i) machine.install_nvrtc(places[i], versions[(i + turn) % 3]);
    machine.install_nvrtc("toolkit/lib64", "13.00");  // It is too new for the driver.
    const std::string variables =
        formatted("KERNLET_NVRTC= LD_LIBRARY_PATH='{0}/system:{1}' VIRTUAL_ENV='{0}/venv' CUDA_HOME='{0}/toolkit'",
                  machine.home(), fs::path(machine.driver_path()).parent_path().string());
    REQUIRE(machine.compilations(variables) > 0);
    CHECK_THAT(machine.entries()[0].string(), has("-nvrtc12.98-"));
  }
}

}  // namespace kernlet::test
