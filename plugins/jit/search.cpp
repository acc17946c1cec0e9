#include "plugins/jit/search.hpp"

#include <algorithm>
#include <sstream>

#include "core/base/system.hpp"

namespace kernlet::plugin::jit {
namespace {

using Paths = std::vector<fs::path>;

#ifdef _WIN32
constexpr const char* kNames[] = {"nvrtc64_130_0.dll", "nvrtc64_120_0.dll"};
constexpr const char* kBuiltins = "nvrtc-builtins64_";
constexpr const char* kInToolkit[] = {"bin", "bin/x64", "Library/bin"};
constexpr const char* kInPackages[] = {"torch/lib", "nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin"};
#else
constexpr const char* kNames[] = {"libnvrtc.so.13", "libnvrtc.so.12"};
constexpr const char* kBuiltins = "libnvrtc-builtins.so.";
constexpr const char* kInToolkit[] = {"lib64", "lib"};
constexpr const char* kInPackages[] = {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"};
#endif

fs::path variable(const char* name) { return path_from(system::environment(name)); }

// The last name first, which is the newest version.
Paths starting_with(const fs::path& folder, std::string_view start) {
  Paths found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (path_text(entry->path().filename()).starts_with(start)) found.push_back(entry->path());
  }
  std::ranges::sort(found, std::greater());
  return found;
}

// Toolkits and Pythons: each has the folders bin and lib, or Windows' equivalents.
Paths prefixes() {
  Paths all = {variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), variable("CUDA_HOME"), variable("CUDA_PATH")};
  Paths programs = {path_from(system::program_file()).parent_path()};
  std::istringstream path(system::environment("PATH"));
  for (std::string folder; std::getline(path, folder, system::kListSeparator);) programs.push_back(path_from(folder));
  for (const fs::path& folder : programs) all.insert(all.end(), {folder.parent_path(), folder});
  all.push_back(variable("HOME") / ".local");
  std::ranges::copy(starting_with("/usr/local", "cuda"), std::back_inserter(all));
  std::erase_if(all, [](const fs::path& prefix) { return !prefix.is_absolute(); });
  return all;
}

Paths folders_to_search(const fs::path& core) {
  Paths folders;
  const auto add_packages = [&](const fs::path& site) {
    for (const char* inside : kInPackages) folders.push_back(site / inside);
  };
  // A wheel has the core in site-packages/kernlet/lib.
  if (core.is_absolute()) add_packages(core.lexically_normal().parent_path().parent_path().parent_path());
  for (const fs::path& prefix : prefixes()) {
    for (const char* inside : kInToolkit) folders.push_back(prefix / inside);
    add_packages(prefix / "Lib/site-packages");
    for (const fs::path& python : starting_with(prefix / "lib", "python3")) {
      add_packages(python / "site-packages");
      add_packages(python / "dist-packages");
    }
  }
  return folders;
}

}  // namespace

std::vector<fs::path> nvrtc_candidates(const fs::path& setting, const fs::path& core) {
  std::error_code ignored;
  const fs::path named = setting.empty() ? setting : fs::absolute(setting, ignored);
  if (!named.empty() && !fs::is_directory(named, ignored)) return {named};

  Paths found;
  if (named.empty()) found.assign(std::begin(kNames), std::end(kNames));
  for (const fs::path& folder : named.empty() ? folders_to_search(core) : Paths{named}) {
    for (const char* name : kNames) {
      const fs::path file = fs::canonical(folder / name, ignored);
      if (!file.empty() && std::ranges::find(found, file) == found.end()) found.push_back(file);
    }
  }
  return found;
}

std::vector<fs::path> builtins_beside(const fs::path& nvrtc) { return starting_with(nvrtc.parent_path(), kBuiltins); }

}  // namespace kernlet::plugin::jit
