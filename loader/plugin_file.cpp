#include "loader/plugin_file.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/base/text.hpp"
#include "loader/library_section.hpp"
#include "loader/plugin_library.hpp"

namespace kernlet {
namespace {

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
  record = {fields["provides"],         fields["name"],        fields["version"], fields["build"],
            parse_gpus(fields["gpus"]), min_driver.value_or(0)};
  if (abi && *abi != KL_PLUGIN_ABI) {
    return formatted("it has plugin ABI {} and this core has ABI {}; upgrade {}, so that both are from one release",
                     *abi, KL_PLUGIN_ABI, *abi < KL_PLUGIN_ABI ? "the plugin" : "the core");
  }
  const bool is_whole = abi && !record.name.empty() && !record.build.empty() && !record.provides.empty() &&
                        (min_driver || record.is_host_library());
  return is_whole ? "" : "its record is damaged; reinstall the plugin";
}

// "1.2" of "1.2.3".
std::string release_of(const std::string& version) {
  return version.substr(0, version.find('.', version.find('.') + 1));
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

std::vector<PluginFile> read_folders(const PluginRequest& request) {
  std::vector<PluginFile> files;
  for (const std::string& folder : request.folders) {
    std::vector<std::string> names = system::names_in(folder);
    std::ranges::sort(names);
    for (const std::string& name : names) {
      if (name.ends_with(system::kLibrarySuffix))
        files.push_back(read_plugin(formatted("{}{}{}", folder, system::kSlashes.back(), name)));
    }
  }
  return files;
}

std::vector<PluginFile> read_named_or_folders(const PluginRequest& request) {
  if (system::folder_length(request.named) == 0) return read_folders(request);
  std::vector<PluginFile> files;
  files.push_back(read_plugin(request.named));
  return files;
}

// A file without a record may be any plugin, so it counts as a base plugin, and as an add-on's if it is named so.
bool provides(const PluginFile& file, const std::string& wanted) {
  if (!file.record.provides.empty()) return file.record.provides == wanted;
  return wanted == kBase || file.file_name().starts_with(formatted("kernlet-{}-", wanted));
}

void* find_entry(PluginFile& file, const char* entry) {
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
  void* function = system::symbol_in(loaded.library, entry);
  if (function == nullptr) fail(KL_NO_BACKEND, "it does not export {}; reinstall the plugin", entry);
  return function;
}

template <class Table>
const Table& table_of(PluginFile& file, const char* entry) {
  const Table* table = reinterpret_cast<const Table* (*)(uint32_t)>(find_entry(file, entry))(KL_PLUGIN_ABI);
  if (table == nullptr) {
    fail(KL_NO_BACKEND, "it does not offer plugin ABI {}; install the core and the plugin from one release",
         KL_PLUGIN_ABI);
  }
  return *table;
}

}  // namespace

std::string build_of(const Descriptor& plugin) {
  Record record;
  parse_record(read_library_section(plugin, KL_PLUGIN_RECORD_SECTION), record);
  return record.build;
}

std::string core_folder() { return own_file.substr(0, system::folder_length(own_file)); }

std::string core_version() { return formatted("{}.{}.{}", KL_VERSION_MAJOR, KL_VERSION_MINOR, KL_VERSION_PATCH); }

std::string PluginFile::file_name() const { return path.substr(system::folder_length(path)); }

bool PluginFile::answers_to(const std::string& name) const {
  const std::string with_suffix = name + std::string(system::kLibrarySuffix);
  const std::string own = file_name();
  return name == path || name == record.name || name == own || with_suffix == own || "kernlet-" + with_suffix == own;
}

PluginRequest request_for_base(const Settings& settings) {
  PluginRequest request{std::string(kBase), core_version(), settings.plugin_folders, settings.plugin};
  if (request.folders.empty() && !own_file.empty()) request.folders.push_back(core_folder() + "kernlet");
  return request;
}

PluginRequest request_for_addon(const Settings& settings, std::string_view addon, std::string_view base_name,
                                const std::string& base_path) {
  PluginRequest request{.provides = std::string(addon),
                        .version = "",
                        .folders = request_for_base(settings).folders,
                        .preferred = formatted("{}-{}", addon, base_name)};
  if (const size_t length = system::folder_length(base_path); length > 0) {
    const std::string beside = base_path.substr(0, length - 1);
    if (std::ranges::count(request.folders, beside) == 0) request.folders.insert(request.folders.begin(), beside);
  }
  return request;
}

std::vector<PluginFile> find_plugins(const PluginRequest& request) {
  std::vector<PluginFile> files = read_named_or_folders(request);
  std::erase_if(files, [&](const PluginFile& file) {
    const bool is_wanted = provides(file, request.provides) && !file.record.is_host_library();
    return !is_wanted && (request.named.empty() || !file.answers_to(request.named));
  });
  for (PluginFile& file : files) {
    const Record& record = file.record;
    if (!file.problem.empty()) continue;
    if (record.provides != request.provides || record.is_host_library()) {
      file.problem = formatted("it is {} of the add-on {}, which is found by itself; name a base plugin",
                               record.is_host_library() ? "the host library" : "a plugin", record.provides);
    } else if (!request.version.empty() && release_of(record.version) != release_of(request.version)) {
      file.problem = formatted("it is of version {} and {} of {}; install both from one release", record.version,
                               request.provides == kBase ? "the core" : "the add-on's host library", request.version);
    }
  }
  return files;
}

PluginFile find_host_library(const PluginRequest& request) {
  PluginFile found;
  found.problem = formatted("the add-on {0} has no host library in {1}; install the package kernlet-{0}",
                            request.provides, join(request.folders, ", "));
  for (PluginFile& file : read_folders(request)) {
    if (!file.answers_to(request.provides) || (file.problem.empty() && !file.record.is_host_library())) continue;
    if (file.problem.empty()) return std::move(file);
    found = std::move(file);
    found.problem = formatted("{} cannot be used: {}", found.path, found.problem);
  }
  return found;
}

std::vector<std::string> find_addons(const PluginRequest& request) {
  std::vector<std::string> addons;
  for (const PluginFile& file : read_folders(request)) {
    if (!provides(file, std::string(kBase)) && std::ranges::count(addons, file.record.provides) == 0)
      addons.push_back(file.record.provides);
  }
  return addons;
}

std::string provided_by_named(const PluginRequest& request) {
  if (request.named.empty()) return request.provides;
  for (const PluginFile& file : read_named_or_folders(request)) {
    if (file.problem.empty() && file.answers_to(request.named) && !file.record.is_host_library())
      return file.record.provides;
  }
  return request.provides;
}

const kl_plugin& load_plugin(PluginFile& file) { return table_of<kl_plugin>(file, "kl_plugin_entry"); }

const kl_addon& load_host_library(PluginFile& file) try {
  return table_of<kl_addon>(file, "kl_addon_entry");
} catch (const Error& error) {
  fail(error.status(), "{} cannot be used: {}", file.path, error.what());
}

}  // namespace kernlet
