#include "loader/plugin_file.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/base/text.hpp"
#include "loader/library_section.hpp"
#include "loader/plugin_library.hpp"

namespace kernlet {
namespace {

constexpr size_t kRequiredTableSize = offsetof(kl_plugin, describe_kernel);

// Resolved as the library loads: the linker may have found it by a relative path, and the program may change folder.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const std::string& own_file =
    *new std::string(system::absolute_path(system::file_holding(reinterpret_cast<void*>(&core_folder))));

std::vector<GpuTarget> parse_gpus(const std::string& text) {
  std::vector<GpuTarget> targets;
  for (const std::string& entry : split(text, ',')) {
    const Reach reach = entry.ends_with("...") ? Reach::kEveryLater
                        : entry.ends_with('+') ? Reach::kLaterMinors
                                               : Reach::kItself;
    const auto numbers = split(entry.substr(0, entry.size() - (reach == Reach::kLaterMinors ? 1 : 0)), '.');
    if (numbers.size() != 2) continue;
    const auto major = parse_number<int>(numbers[0]);
    const auto minor = parse_number<int>(numbers[1]);
    if (major && minor) targets.push_back({*major, *minor, reach});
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
  file.descriptor = system::open_file(path, system::Access::kReadAtOnce);
  if (!file.descriptor.is_open()) {
    file.problem = formatted("it cannot be opened: {}; check the path and its permissions", system_message(errno));
    return file;
  }
  try {
    file.problem = parse_record(read_library_section(file.descriptor, KL_PLUGIN_RECORD_SECTION), file.record);
  } catch (const Error& error) {
    file.problem = formatted("{}; reinstall the plugin", error.what());
  }
  return file;
}

std::vector<std::string> libraries_in(const std::string& folder) {
  std::vector<std::string> paths;
  for (const std::string& name : system::names_in(folder)) {
    if (name.ends_with(system::kLibrarySuffix))
      paths.push_back(formatted("{}{}{}", folder, system::kSlashes.back(), name));
  }
  std::ranges::sort(paths);
  return paths;
}

}  // namespace

std::string build_of(const Descriptor& plugin) {
  Record record;
  parse_record(read_library_section(plugin, KL_PLUGIN_RECORD_SECTION), record);
  return record.build;
}

std::string core_folder() { return own_file.substr(0, system::folder_length(own_file)); }

std::vector<std::string> plugin_folders(const Settings& settings) {
  if (!settings.plugin_folders.empty()) return settings.plugin_folders;
  return own_file.empty() ? std::vector<std::string>{} : std::vector{core_folder() + "kernlet"};
}

std::vector<PluginFile> find_plugins(const Settings& settings) {
  std::vector<PluginFile> files;
  if (system::folder_length(settings.plugin) > 0) {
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
  if (loaded.library == nullptr) loaded.library = open_plugin_library(file, loaded.descriptor);
  if (loaded.library == nullptr)
    fail(KL_NO_BACKEND, "it does not load ({}); reinstall the plugin", system::library_error());
  const auto entry = reinterpret_cast<decltype(&kl_plugin_entry)>(system::symbol_in(loaded.library, "kl_plugin_entry"));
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
