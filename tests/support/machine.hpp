// A machine for the kernlet command to run on: the fake driver, and a folder of plugins.
#pragma once

#include <nlohmann/json.hpp>

#include "tests/support/checkpoints.hpp"

namespace kernlet::test {

class Machine {
 public:
  // `description` is FAKE_CUDA. The driver is there only under the name libcuda.so.1, as on WSL.
  explicit Machine(std::string description) : description_(std::move(description)) {
    write_file(scratch_ / "libcuda.so.1", read_file(KERNLET_FAKE_DRIVER));
  }

  void install(const std::string& file_name, const std::string& contents) const {
    write_file(plugins_ / file_name, contents);
  }
  [[nodiscard]] const Folder& plugins() const { return plugins_; }
  [[nodiscard]] std::string driver_path() const { return scratch_ / "libcuda.so.1"; }

  [[nodiscard]] Finished run(const std::string& arguments, const std::string& variables = "") const {
    return run_command(arguments, formatted("LD_LIBRARY_PATH='{}' KERNLET_PLUGIN_PATH='{}' FAKE_CUDA='{}' {}",
                                            scratch_.path(), plugins_.path(), description_, variables));
  }

  // Fails the test unless doctor succeeds without making a context or loading a plugin.
  [[nodiscard]] nlohmann::json doctor(const std::string& variables = "") const {
    const std::string watched = formatted("STUB_ANNOUNCE=1 FAKE_CUDA='{};watch=1' {}", description_, variables);
    CHECK(run("doctor", watched).code == 0);
    const Finished finished = run("doctor --json", watched);
    REQUIRE(finished.code == 0);
    CHECK(finished.err.empty());
    return nlohmann::json::parse(finished.out);
  }

  // Prints JSON with the backend that did the work.
  [[nodiscard]] Finished multiply(const std::string& device, const std::string& variables = "",
                                  int64_t tokens = 1) const {
    return run(
        formatted(
            "matmul '{}' --tensor zero_f16_nf4_b64_plain.weight --input '{}' --output '{}' --force --json --device {}",
            golden("bitsandbytes/cases_4bit.safetensors"),
            save_npy(scratch_ / "x.npy", HostArray(KL_F16, {tokens, 128})), scratch_ / "y.npy", device),
        variables);
  }

  // With cuda the command fails with one message. With auto it uses the CPU, and warns once if `warns`.
  void check_refusal(const std::string& cause, const std::string& remedy, bool warns = true) const {
    const Finished refused = multiply("cuda");
    CHECK(refused.code == 1);
    CHECK_THAT(refused.err, has(cause) && has(remedy));
    CHECK(std::ranges::count(refused.err, '\n') == 1);
    const Finished fallen_back = multiply("auto");
    CHECK(fallen_back.code == 0);
    CHECK_THAT(fallen_back.out, has(R"("backend": "cpu")"));
    CHECK(std::ranges::count(fallen_back.err, '\n') == (warns ? 1 : 0));
    if (warns) CHECK_THAT(fallen_back.err, has(cause) && has(remedy));
  }

 private:
  std::string description_;
  Folder scratch_;
  Folder plugins_;
};

}  // namespace kernlet::test
