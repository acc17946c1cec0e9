#include "core/cli/installation.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "core/base/paths.hpp"
#include "core/base/system.hpp"

namespace kernlet::cli {
namespace {

// Each kind of package brings its own line. The words in braces are filled in.
constexpr const char* kCommandFile = "kernlet-install.txt";
constexpr const char* kInBuildTree = "make build CMAKE_FLAGS=-DKERNLET_PLUGINS={plugin}";

std::string shell_word(const std::string& text) {
#ifdef _WIN32
  return text.find_first_of(" &()^;,") == std::string::npos ? text : '"' + text + '"';
#else
  const auto is_plain = [](unsigned char each) {
    return std::isalnum(each) != 0 || std::strchr("/._+-", each) != nullptr;
  };
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string quoted = "'";
  for (const char each : text) quoted += each == '\'' ? "'\\''" : std::string(1, each);
  return quoted + "'";
#endif
}

}  // namespace

std::string install_command(const std::string& core_folder, const std::string& package) {
  const fs::path folder = path_from(core_folder).parent_path();
  std::string command;
  if (!std::getline(std::ifstream(folder / kCommandFile), command)) command = kInBuildTree;
  // A build from source names only the architecture, and makes the add-ons for it too.
  const size_t dash = command.find("kernlet-{plugin}") != std::string::npos ? package.find('-') : package.rfind('-');
  const std::pair<std::string_view, std::string> words[] = {{"{plugin}", package.substr(dash + 1)},
                                                            {"{prefix}", shell_word(path_text(folder.parent_path()))}};
  for (const auto& [word, meaning] : words) {
    for (size_t at = command.find(word); at != std::string::npos; at = command.find(word, at + meaning.size()))
      command.replace(at, word.size(), meaning);
  }
  return command;
}

std::string ggml_backend_in(const std::string& core_folder) {
  const std::string name = system::kLibrarySuffix == ".dll" ? "ggml-kernlet.dll" : "libggml-kernlet.so";
  const std::string path = path_text(path_from(core_folder).parent_path() / name);
  return system::status_of(path).kind == system::FileKind::kRegular ? path : "";
}

std::string command_to_set(const std::string& variable, const std::string& value) {
#ifdef _WIN32
  return "set \"" + variable + "=" + value + '"';
#else
  return "export " + variable + "=" + shell_word(value);
#endif
}

}  // namespace kernlet::cli
