#include "tests/support/support.hpp"

#include <kernlet/plugin.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace kernlet::test {

std::string outcome(kl_status status) {
  constexpr const char* kNames[] = {"ok",       "invalid",      "unsupported", "no backend",  "no memory",
                                    "bad data", "device error", "internal",    "device lost", "cancelled"};
  return status == KL_OK ? "ok" : formatted("{}: {}", kNames[status], kl_last_error());
}

Folder::Folder() : path_(std::filesystem::temp_directory_path() / "kernlet-test-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make a temporary folder");
}

Folder::~Folder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::vector<std::string> Folder::names() const {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(path_)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

std::string read_file(const std::string& path) {
  std::stringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

std::string write_file(const std::string& path, std::string_view contents) {
  std::filesystem::remove(path);  // A new file, in case the old one is mapped.
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

std::string stub_plugin(const std::string& name, const std::string& gpus, const std::string& more) {
  std::string record =
      formatted("name={}\nversion={}.{}.9\nbuild={:x}\nabi={}\nprovides=base\ngpus={}\nmin_driver=12000\n{}", name,
                KL_VERSION_MAJOR, KL_VERSION_MINOR, std::hash<std::string>()(gpus + more), KL_PLUGIN_ABI, gpus, more);
  record.resize(512);
  std::string library = read_file(KERNLET_STUB_PLUGIN);
  return library.replace(library.find("RECORD GOES HERE"), record.size(), record);
}

std::string stub_addon_plugin(const std::string& base, const std::string& gpus, const std::string& more) {
  return stub_plugin("example-" + base, gpus, "provides=example\nversion=1.0.3\n" + more);
}

kl::Context stub_context(int gpu, const std::string& more, const std::string& memory_limit) {
  const Folder folder;
  return create_context({formatted("cuda:{}", gpu), memory_limit,
                         write_file(folder / "stub.so", stub_plugin("stub", "7.5,8.0+,9.0", more))});
}

Finished run_command(const std::string& arguments, const std::string& prefix) {
  const Folder folder;
  const std::string line =
      formatted("({} '{}' {}) >'{}' 2>'{}'", prefix, KERNLET_COMMAND, arguments, folder / "out", folder / "err");
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"), read_file(folder / "err")};
}

bool holds_in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace kernlet::test
