#include "loader/plugin_file.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "loader/elf_section.hpp"

namespace kernlet {
namespace {

constexpr size_t kRequiredTableSize = offsetof(kl_plugin, describe_kernel);

std::string absolute_path(const char* path) {
  char resolved[PATH_MAX];
  return realpath(path, resolved) != nullptr ? resolved : path;
}

// Resolved as the library loads: the linker may have found it by a relative path, and the program may change folder.
std::string find_default_folder() noexcept {
  Dl_info library = {};
  if (dladdr(reinterpret_cast<void*>(&find_default_folder), &library) == 0) return "";
  const std::string path = absolute_path(library.dli_fname);
  return path.starts_with('/') ? path.substr(0, path.rfind('/')) + "/kernlet" : "";
}
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const std::string& default_folder = *new std::string(find_default_folder());

std::vector<GpuTarget> parse_gpus(const std::string& text) {
  std::vector<GpuTarget> targets;
  for (const std::string& entry : split(text, ',')) {
    const bool later = entry.ends_with('+');
    const auto numbers = split(entry.substr(0, entry.size() - (later ? 1 : 0)), '.');
    if (numbers.size() != 2) continue;
    const auto major = parse_number<int>(numbers[0]);
    const auto minor = parse_number<int>(numbers[1]);
    if (major && minor) targets.push_back({*major, *minor, later});
  }
  return targets;
}

// Fills in the record as far as it can be read, and gives the reason if this core cannot use the plugin.
std::string parse_record(const std::string& text, Record& record) {
  std::map<std::string, std::string> fields;
  for (const std::string& line : split(text.substr(0, text.find('\0')), '\n')) {
    const size_t equals = line.find('=');
    if (equals != std::string::npos) fields[line.substr(0, equals)] = line.substr(equals + 1);
  }
  if (fields.empty()) return "it is a library, but not a kernlet plugin; move it out of the plugin folder";
  const auto abi = parse_number<int>(fields["abi"]);
  const auto min_driver = parse_number<int>(fields["min_driver"]);
  record = {fields["name"], fields["version"], fields["build"], parse_gpus(fields["gpus"]), min_driver.value_or(0)};
  if (abi && *abi != KL_PLUGIN_ABI) {
    return formatted("it has plugin ABI {} and this core has ABI {}; install the core and the plugin from one release",
                     *abi, KL_PLUGIN_ABI);
  }
  if (!abi || !min_driver || record.name.empty() || record.build.empty() || fields["provides"].empty()) {
    return "its record is damaged; reinstall the plugin";
  }
  if (fields["provides"] != "base") {
    return formatted("it is an add-on ({}), which this core does not use", fields["provides"]);
  }
  return "";
}

PluginFile read_plugin(const std::string& path) {
  PluginFile file;
  file.path = path;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file.descriptor = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.descriptor.is_open()) {
    file.problem = formatted("it cannot be opened: {}; check the path and its permissions", system_message(errno));
    return file;
  }
  try {
    file.problem = parse_record(read_elf_section(file.descriptor.number(), KL_PLUGIN_RECORD_SECTION), file.record);
  } catch (const Error& error) {
    file.problem = formatted("{}; reinstall the plugin", error.what());
  }
  return file;
}

std::vector<std::string> libraries_in(const std::string& folder) {
  std::vector<std::string> paths;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (!listing) return paths;
  while (const dirent* entry = readdir(listing.get())) {
    if (std::string_view(entry->d_name).ends_with(".so")) paths.push_back(folder + "/" + entry->d_name);
  }
  std::ranges::sort(paths);
  return paths;
}

// A copy in memory, so that overwriting the file cannot change code that is running. Closed if the system allows none.
Descriptor private_copy(const PluginFile& file) {
  Descriptor copy(memfd_create(("kernlet-" + file.record.name).c_str(), MFD_CLOEXEC));
  off_t offset = 0;
  for (ssize_t sent = 1; sent != 0;) {
    sent = sendfile(copy.number(), file.descriptor.number(), &offset, 1 << 30);
    if (sent < 0) return Descriptor();
  }
  Record record;
  parse_record(read_elf_section(copy.number(), KL_PLUGIN_RECORD_SECTION), record);
  if (record.build != file.record.build) fail(KL_NO_BACKEND, "it changed while it was being loaded; try again");
  return copy;
}

// dlopen knows libraries by path, so it would answer a replaced path with the old one. A descriptor that stays open
// gives each build a path of its own.
void* open_library(PluginFile& file, Descriptor& kept) {
  // By number, since a debugger opens the same path, and would take "self" to mean its own descriptors.
  const std::string descriptors = absolute_path("/proc/self/fd");
  if (access(descriptors.c_str(), X_OK) != 0) return dlopen(file.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  Descriptor copy = private_copy(file);
  for (Descriptor* source : {&copy, &file.descriptor}) {
    if (!source->is_open()) continue;
    if (void* library = dlopen(formatted("{}/{}", descriptors, source->number()).c_str(), RTLD_NOW | RTLD_LOCAL)) {
      kept = std::move(*source);
      return library;
    }
  }
  return nullptr;
}

}  // namespace

std::vector<std::string> plugin_folders(const Settings& settings) {
  if (!settings.plugin_folders.empty()) return settings.plugin_folders;
  return default_folder.empty() ? std::vector<std::string>{} : std::vector{default_folder};
}

std::vector<PluginFile> find_plugins(const Settings& settings) {
  std::vector<PluginFile> files;
  if (settings.plugin.find('/') != std::string::npos) {
    files.push_back(read_plugin(settings.plugin));
    return files;
  }
  for (const std::string& folder : plugin_folders(settings)) {
    for (const std::string& path : libraries_in(folder)) files.push_back(read_plugin(path));
  }
  return files;
}

kl_plugin load_plugin(PluginFile& file) {
  struct Loaded {
    Descriptor descriptor;
    void* library = nullptr;
  };
  static std::mutex mutex;
  static auto& loaded_builds = *new std::map<std::string, Loaded>;
  const std::lock_guard lock(mutex);

  Loaded& loaded = loaded_builds[file.record.name + ' ' + file.record.build];
  if (loaded.library == nullptr) loaded.library = open_library(file, loaded.descriptor);
  if (loaded.library == nullptr) fail(KL_NO_BACKEND, "it does not load ({}); reinstall the plugin", dlerror());
  const auto entry = reinterpret_cast<decltype(&kl_plugin_entry)>(dlsym(loaded.library, "kl_plugin_entry"));
  if (entry == nullptr) fail(KL_NO_BACKEND, "it does not export kl_plugin_entry; reinstall the plugin");
  const kl_plugin* table = entry(KL_PLUGIN_ABI);
  if (table == nullptr || table->size < kRequiredTableSize || table->abi != KL_PLUGIN_ABI) {
    fail(KL_NO_BACKEND, "it does not offer plugin ABI {}; install the core and the plugin from one release",
         KL_PLUGIN_ABI);
  }
  kl_plugin known{};
  std::memcpy(&known, table, std::min<size_t>(table->size, sizeof(known)));
  return known;
}

}  // namespace kernlet
