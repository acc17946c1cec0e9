// Plugin files and add-ons' host libraries: finding them, reading their records, and loading one.
#pragma once

#include <kernlet/plugin.h>

#include <string>
#include <vector>

#include "core/base/descriptor.hpp"
#include "core/base/settings.hpp"

namespace kernlet {

constexpr std::string_view kBase = "base";

enum class Reach : uint8_t { kItself, kLaterMinors, kEveryLater };

struct GpuTarget {
  int major = 0;
  int minor = 0;
  Reach reach = Reach::kItself;
};

// See KL_PLUGIN_RECORD_SECTION.
struct Record {
  std::string provides;
  std::string name;
  std::string version;
  std::string build;
  std::vector<GpuTarget> gpus;
  int min_driver = 0;

  [[nodiscard]] bool is_host_library() const { return !name.empty() && provides != kBase && name == provides; }
};

struct PluginFile {
  std::string path;
  Descriptor descriptor;  // The file whose record was read, even if the path is replaced since.
  Record record;
  std::string problem;  // Why it is of no use on any GPU, with the remedy. Empty if it is sound.

  [[nodiscard]] std::string file_name() const;
  // Whether a user's word means this file. Its file name counts too, since a damaged file has no record.
  [[nodiscard]] bool answers_to(const std::string& name) const;
};

// Which plugins to look for, and where.
struct PluginRequest {
  std::string provides;
  std::string version;  // Whose major and minor they must have. Empty for any.
  std::vector<std::string> folders;
  std::string named = {};      // The only one that may be used, by its name or its path.
  std::string preferred = {};  // The name of one that ranks first if it fits.
};

// The folders are those that the settings name, or else kernlet/ beside the core library.
PluginRequest request_for_base(const Settings& settings);
// An add-on's plugin follows the base plugin, and is also looked for beside it. The CPU has no path.
PluginRequest request_for_addon(const Settings& settings, std::string_view addon, std::string_view base_name,
                                const std::string& base_path);

// These read records, and run no file.
// The file that the request names by its path, or else the plugins in its folders that provide what it asks for.
std::vector<PluginFile> find_plugins(const PluginRequest& request);
// If there is none, its problem says what to install.
PluginFile find_host_library(const PluginRequest& request);
// The add-ons of which the request's folders hold any file.
std::vector<std::string> find_addons(const PluginRequest& request);
// What the plugin that the request names provides. The request's own if there is no such plugin.
std::string provided_by_named(const PluginRequest& request);

// As its record has it. Throws if the file is not a whole library.
std::string build_of(const Descriptor& plugin);

// The one that holds the core library, ending in a slash. Empty if that is not known.
std::string core_folder();
std::string core_version();

// Files stay loaded, and the same build of one is loaded only once.
const kl_plugin& load_plugin(PluginFile& file);
const kl_addon& load_host_library(PluginFile& file);

}  // namespace kernlet
