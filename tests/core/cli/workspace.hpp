// A folder to run the command in, which starts with a small model's weights as the file "model".
#pragma once

#include <nlohmann/json.hpp>

#include "tests/support/checkpoints.hpp"

namespace kernlet::test {

constexpr const char* kLayer = "model.layers.0.mlp.down_proj.weight";

struct Workspace {
  Folder folder;
  std::string model = copy_of_golden("bitsandbytes/tiny_llama_bf16/model.safetensors", folder / "model");

  [[nodiscard]] Finished run(const std::string& arguments, const std::string& prefix = "") const {
    return run_command(arguments, formatted("cd '{}'; {} KERNLET_DEVICE=cpu", folder.path(), prefix));
  }

  nlohmann::json succeed(const std::string& arguments) const {
    const Finished finished = run(arguments + " --json");
    INFO(finished.err);
    REQUIRE(finished.code == 0);
    return nlohmann::json::parse(finished.out);
  }

  // It must also leave the folder as it was.
  void check_failure(const std::string& arguments, const std::string& cause, const std::string& prefix = "") const {
    const auto before = folder.names();
    const Finished finished = run(arguments, prefix);
    CHECK(finished.code == 1);
    CHECK(finished.out.empty());
    CHECK_THAT(finished.err, has(cause));
    CHECK(folder.names() == before);
  }
};

}  // namespace kernlet::test
