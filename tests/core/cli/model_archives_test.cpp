// Models' files and folders, compressed without loss.
#include <filesystem>
#include <fstream>

#include "tests/core/cli/workspace.hpp"

namespace kernlet::test {
namespace {

std::string all_of_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

TEST_CASE_METHOD(Workspace, "a model's file comes back byte for byte") {
  CHECK(succeed("compress model packed")["ratio"] > 1.4);
  CHECK(succeed("inspect packed")["decoded_bytes"] == all_of_file(model).size());
  succeed("decompress packed back.safetensors");
  CHECK(all_of_file(folder / "back.safetensors") == all_of_file(model));
}

TEST_CASE_METHOD(Workspace, "a model's folder comes back with all that it holds") {
  std::filesystem::create_directories(folder / "in/more/empty");
  std::filesystem::create_symlink(model, folder / "in/model.safetensors");
  copy_of_golden("gguf/cases.gguf", folder / "in/more/cases.gguf");
  std::ofstream(folder / "in/cut.safetensors") << all_of_file(model).substr(0, 5000);
  std::ofstream(folder / "in/nothing") << "";
  CHECK(succeed("compress in packed")["files"] == 4);
  succeed("decompress packed out/");
  for (const std::string name : {"model.safetensors", "more/cases.gguf", "cut.safetensors", "nothing"})
    CHECK(all_of_file(folder / ("out/" + name)) == all_of_file(folder / ("in/" + name)));
  CHECK(std::filesystem::is_directory(folder / "out/more/empty"));
  check_failure("decompress packed out", "name a new or empty one");
}

TEST_CASE_METHOD(Workspace, "a damaged archive writes nothing") {
  succeed("compress model packed");
  const std::string whole = all_of_file(folder / "packed");
  for (const size_t at : {size_t{9}, size_t{40}, whole.size() / 2, whole.size() - 2}) {
    std::string changed = whole;
    changed[at] ^= 4;
    std::ofstream(folder / "bad", std::ios::binary) << changed;
    check_failure("decompress bad back", "damaged");
  }
  std::ofstream(folder / "bad", std::ios::binary) << whole.substr(0, whole.size() - 1);
  check_failure("decompress bad back", "cut short");
}

}  // namespace kernlet::test
